#include "onnx/operators/geometry.h"

#include <algorithm>

#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

/// Strides and dilations are 32-bit too, so that no position overflows.
int64_t checkedSide(int64_t size) {
  if (size > INT32_MAX) reject("an image or a window of side {} is too large: the most is {}", size, INT32_MAX);
  return size;
}

}  // namespace

Geometry::Geometry(const OnnxNode& node, const Shape& window)
    : window(window), autoPad(node.text("auto_pad", "NOTSET")) {
  const int64_t rank = std::ssize(window);
  if (rank == 0 || std::ranges::min(window) < 1 || std::ranges::max(window) > INT32_MAX) {
    reject("{} is not the shape of a window", toString(window));
  }
  if (node.ints("kernel_shape", window) != window) reject("kernel_shape must be the weights' {}", toString(window));
  if (!autoPad.empty() && autoPad != "NOTSET" && autoPad != "VALID" && autoPad != "SAME_UPPER" &&
      autoPad != "SAME_LOWER") {
    reject("auto_pad \"{}\" is not known", autoPad);
  }
  strides = boundedInts(node, "strides", rank, 1);
  dilations = boundedInts(node, "dilations", rank, 1);
  for (int64_t axis = 0; axis < rank; ++axis) checkedSide(extent(axis));
  if (autoPad == "VALID") node.ignore({"pads"});
  const Ints pads = autoPad == "VALID" ? Ints(2 * rank, 0) : boundedInts(node, "pads", 2 * rank, 0);
  padBegin = sublist(pads, 0, rank);
  padEnd = sublist(pads, rank, 2 * rank);
}

Geometry::Geometry(const OnnxNode& node, const Shape& input, const Shape& window) : Geometry(node, window) {
  if (input.size() != window.size() + 2) reject("a window {} does not fit {}", toString(window), toString(input));
  for (int64_t i = 0; i < std::ssize(window); ++i) {
    const int64_t size = checkedSide(input[i + 2]);
    if (autoPad.starts_with("SAME")) splitPadding(i, (ceilDiv(size, strides[i]) - 1) * strides[i] + extent(i) - size);
    const int64_t travel = size + padBegin[i] + padEnd[i] - extent(i) + (node.flag("ceil_mode") ? strides[i] - 1 : 0);
    if (travel < 0) reject("the input {} is smaller than the window {}", toString(input), toString(window));
    int64_t count = travel / strides[i] + 1;
    // Rounding up must not add a window that starts in the padding.
    if (node.flag("ceil_mode") && (count - 1) * strides[i] >= size + padBegin[i]) --count;
    // With enough padding, a tiny input can have any number of taps.
    if (window[i] > size) checkTable({count, window[i]});
    output.push_back(count);
  }
}

void Geometry::splitPadding(int64_t axis, int64_t total) {
  total = std::max<int64_t>(total, 0);
  padBegin[axis] = autoPad == "SAME_UPPER" ? total / 2 : total - total / 2;
  padEnd[axis] = total - padBegin[axis];
}

Value Geometry::tapCoordinates(Graph& graph, int64_t axis) const {
  const Shape both = joined(window, output);
  const Value inWindow = iota(graph, both, axis) * static_cast<double>(dilations[axis]);
  const Value start = iota(graph, both, std::ssize(window) + axis) * static_cast<double>(strides[axis]);
  return flatten(broadcast(start - static_cast<double>(padBegin[axis]) + inWindow, both), std::ssize(window));
}

Ints boundedInts(const OnnxNode& node, std::string_view name, int64_t size, int64_t least) {
  Ints values = node.ints(name, Ints(size, least));
  if (std::ssize(values) != size ||
      std::ranges::any_of(values, [&](int64_t n) { return n < least || n > INT32_MAX; })) {
    reject("{} must be {} numbers of at least {}", name, size, least);
  }
  return values;
}

Shape spatialShape(Value x) {
  if (x.rank() < 3) reject("it needs a tensor [N, C, spatial...], but got {}", toString(x.shape()));
  Shape shape = sublist(x.shape(), 2, x.rank());
  std::ranges::for_each(shape, checkedSide);
  return shape;
}

Value withBias(const OnnxNode& node, size_t position, Value y) {
  return node.hasInput(position) ? y + reshape(node.input(position), joined({y.dim(1)}, Shape(y.rank() - 2, 1))) : y;
}

}  // namespace onnxfit::onnx
