// Padding and cropping.
#include <algorithm>

#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

/// Each time that the padding goes round the axis is a node of its own.
constexpr int64_t kMostRounds = 1024;

/// `x` between two borders that repeat `first` and `last`.
Value bordered(Value x, int64_t axis, int64_t before, int64_t after, Value first, Value last) {
  Values parts = {x};
  if (before > 0) parts.insert(parts.begin(), broadcast(first, replaced(x.shape(), axis, before)));
  if (after > 0) parts.push_back(broadcast(last, replaced(x.shape(), axis, after)));
  return concat(parts, axis);
}

/// `x` continued periodically, as slices that run forwards or, when it is mirrored, also backwards.
Value continued(Value x, int64_t axis, int64_t before, int64_t after, bool isMirrored) {
  const int64_t size = x.dim(axis);
  if ((before + after) / size > kMostRounds) reject("the pads are too large for an axis of size {}", size);
  const int64_t period = isMirrored ? 2 * (size - 1) : size;
  Values parts;
  for (int64_t at = -before; at < size + after; at += parts.back().dim(axis)) {
    const int64_t phase = (at % period + period) % period;
    const int64_t left = size + after - at;
    parts.push_back(phase < size ? sliceAxis(x, axis, phase, std::min(left, size - phase))
                                 : sliceAxis(x, axis, period - phase, std::min(left, period - phase), -1));
  }
  return concat(parts, axis);
}

/// Negative amounts crop, and do so first.
Value padded(Value x, Ints before, Ints after, const std::string& mode, Value fill) {
  Shape shape = x.shape();
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t start = std::max<int64_t>(-before[axis], 0);
    const int64_t kept = x.dim(axis) - start + std::min<int64_t>(after[axis], 0);
    shape[axis] += before[axis] + after[axis];
    if (shape[axis] < 0 || (kept <= 0 && shape[axis] > 0 && mode != "constant")) {
      reject("the pads leave nothing of axis {}", axis);
    }
    x = sliceAxis(x, axis, kept > 0 ? start : 0, std::max<int64_t>(kept, 0));
    before[axis] = std::clamp<int64_t>(before[axis], 0, shape[axis]);
    after[axis] = shape[axis] - before[axis] - x.dim(axis);
  }
  if (x.size() == 0) return broadcast(fill, shape);
  if (mode == "constant" && uniformValue(fill) == 0) return pad(x, before, Ints(x.rank(), 1), shape);
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (mode == "constant") {
      x = bordered(x, axis, before[axis], after[axis], fill, fill);
    } else if (mode == "edge" || x.dim(axis) == 1) {
      x = bordered(x, axis, before[axis], after[axis], sliceAxis(x, axis, 0, 1),
                   sliceAxis(x, axis, x.dim(axis) - 1, 1));
    } else {
      x = continued(x, axis, before[axis], after[axis], mode == "reflect");
    }
  }
  return x;
}

Value padOperator(const OnnxNode& node) {
  const Value x = node.input(0);
  const std::string mode = node.text("mode", "constant");
  if (mode != "constant" && mode != "edge" && mode != "reflect" && mode != "wrap")
    reject("mode \"{}\" is not known", mode);
  const Ints pads = node.has("pads") ? node.attribute("pads").ints : node.knownInts(1);
  const Ints axes = wrapAxes(node.hasInput(3) ? node.knownInts(3) : range(0, x.rank()), x.rank());
  if (pads.size() != 2 * axes.size() ||
      std::ranges::any_of(pads, [](int64_t n) { return n < INT32_MIN || n > INT32_MAX; })) {
    reject("it needs two 32-bit pads for each of {} axes, but got {}", axes.size(), toString(pads));
  }
  Ints before(x.rank());
  Ints after(x.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = pads[i];
    after[axes[i]] = pads[axes.size() + i];
  }
  const bool hasFill = node.hasInput(2) && node.input(2).size() > 0;
  const Value fill = hasFill ? reshape(node.input(2), {}) : full(node.graph(), {x.dtype(), {}}, node.real("value", 0));
  return padded(x, before, after, mode, fill);
}

Value centerCropPad(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape sizes = node.knownInts(1);
  const Ints axes = wrapAxes(node.ints("axes", range(0, x.rank())), x.rank());
  if (sizes.size() != axes.size())
    reject("it needs a size for each of {} axes, but got {}", axes.size(), toString(sizes));
  Ints before(x.rank());
  Ints after(x.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t growth = elementCount({sizes[i]}) - x.dim(axes[i]);
    before[axes[i]] = growth / 2;
    after[axes[i]] = growth - growth / 2;
  }
  return padded(x, before, after, "constant", full(node.graph(), {x.dtype(), {}}, 0));
}

}  // namespace

Operators paddingOperators() {
  return {
      {"CenterCropPad", centerCropPad, "p-"},
      {"Pad", padOperator, "p-"},
  };
}

}  // namespace onnxfit::onnx
