#include "onnx/levels.h"

#include <algorithm>
#include <cmath>

#include "ir/composites.h"
#include "onnx/operators/formulas.h"

namespace onnxfit::onnx {
namespace {

std::pair<double, double> rangeOf(DType dtype) {
  if (!isInteger(dtype) || byteSize(dtype) > 2) reject("cannot quantize to {}", nameOf(dtype));
  const double levels = std::exp2(8 * byteSize(dtype));
  const double lowest = isSignedInteger(dtype) ? -levels / 2 : 0;
  return {lowest, lowest + levels - 1};
}

/// The levels of `x`, and `x` with a gradient of zero where they are out of range.
struct Rounded {
  Rounded(Value x, Value unbounded, std::pair<double, double> range)
      : levels(clamp(unbounded, range.first, range.second)), carrier(select(equal(levels, unbounded), x, 0.0)) {}

  Value levels;
  Value carrier;
};

Value withoutGradient(Value x) { return rounded(x, fullLike(x, 0)); }

Item withTwin(Value levels, Value carrier, Value scale, DType dtype) {
  return {.tensor = cast(levels, dtype),
          .twin = {.levels = rounded(levels, carrier / scale), .unrounded = carrier, .scale = scale}};
}

/// Whether a tensor only holds the numbers in some packed bytes, as a four-bit one does.
bool isUnpacked(Value x) {
  return x.op() == Op::Dequantise && uniformValue(x.operand(1)) == 1 && uniformValue(x.operand(2)) == 0;
}

/// `shape` is that of the levels, perhaps with an axis cut into blocks.
Value realValues(const Item& x, const Shape& shape, Value scale, Value zero, int64_t bits) {
  const Item::Twin& twin = x.twin;
  if (twin.shadow) {
    const Value weight = cast(reshape(twin.shadow, shape), scale.dtype());
    const Rounded grid(weight, nearestInteger(weight / select(equal(scale, 0.0), 1.0, scale) + zero), twin.range);
    return rounded((grid.levels - zero) * scale, grid.carrier);
  }
  if (twin.levels) {
    const Value real = (cast(reshape(twin.levels, shape), scale.dtype()) - zero) * scale;
    return twin.scale == scale && twin.unrounded.type() == real.type() ? rounded(real, twin.unrounded) : real;
  }
  Value bytes = x.tensor;
  bool isSigned = bytes.dtype() == DType::I8;
  if (isUnpacked(bytes)) {
    bits = bytes.node().attributes.integer("bits");
    isSigned = bytes.node().attributes.integer("signed") != 0;
    bytes = bytes.operand(0);
  }
  const bool fillsBytes = !shape.empty() && shape.back() * bits % 8 == 0;
  if (!isInteger(bytes.dtype()) || byteSize(bytes.dtype()) > 1 || !fillsBytes || scale.dtype() != DType::F32)
    return (cast(reshape(x.tensor, shape), scale.dtype()) - zero) * scale;
  bytes = reshape(bytes, replaced(shape, shape.size() - 1, shape.back() * bits / 8));
  return dequantised(bytes, scale, zero, {{"bits", bits}, {"signed", int64_t{isSigned}}});
}

}  // namespace

Value spread(Value parameter, const Shape& shape, const Ints& axes, int64_t blockSize) {
  if (parameter.size() == 1) return reshape(parameter, {});
  const int64_t rank = std::ssize(shape);
  // The operators on matrices also take one that is ready to broadcast.
  if (blockSize <= 0 && rank > 2 && parameter.rank() == rank && broadcastShapes(shape, parameter.shape()) == shape)
    return parameter;
  const Ints used = wrapAxes(sublist(axes, 0, std::clamp<int64_t>(parameter.rank(), 1, std::ssize(axes))), rank);
  const int64_t size = shape[used[0]];
  blockSize = std::min(blockSize, std::max<int64_t>(size, 1));
  const Shape expected = blockSize > 0 ? replaced(shape, used[0], ceilDiv(size, blockSize)) : permuted(shape, used);
  if (parameter.shape() != expected) {
    reject("a scale or zero point for {} must be one number or {}, but is {}", toString(shape), toString(expected),
           toString(parameter.shape()));
  }
  if (blockSize > 0)
    return gather(parameter, iota(parameter.graph(), {size}, 0) / static_cast<double>(blockSize), used[0]);
  Shape aligned(rank, 1);
  for (const int64_t axis : used) aligned[axis] = shape[axis];
  return reshape(parameter, aligned);
}

Item quantise(Value x, const Scaling& scaling, DType dtype) {
  const Value scale = spread(scaling.scale, x.shape(), scaling.axes, scaling.blockSize);
  const Value zero = spread(scaling.zero, x.shape(), scaling.axes, scaling.blockSize);
  x = cast(x, scale.dtype());
  const Rounded grid(x, nearestInteger(x / scale) + zero, rangeOf(dtype));
  // A scale that was made to fit has no gradient, and leaves nothing out of range.
  return withTwin(grid.levels, isRounding(scaling.scale) ? x : grid.carrier, scale, dtype);
}

Value dequantise(const Item& levels, const Scaling& scaling, int64_t bits) {
  Shape shape = levels.asTensor().shape();
  if (bits < 8) shape.back() *= 8 / bits;
  const auto& [scale, zero, axes, blockSize] = scaling;
  const int64_t axis = blockSize > 0 && scale.size() > 1 ? wrapAxis(axes.at(0), std::ssize(shape)) : -1;
  const bool hasWholeBlocks = axis >= 0 && shape[axis] % blockSize == 0 &&
                              scale.shape() == replaced(shape, axis, shape[axis] / blockSize) &&
                              (zero.size() == 1 || zero.shape() == scale.shape());
  if (!hasWholeBlocks)
    return realValues(levels, shape, spread(scale, shape, axes, blockSize), spread(zero, shape, axes, blockSize), bits);
  // With an axis of their own, blocks need no copy of their scale for each element.
  Shape blocked = scale.shape();
  blocked.insert(blocked.begin() + axis + 1, blockSize);
  const Value zeros = zero.size() == 1 ? reshape(zero, {}) : unsqueeze(zero, axis + 1);
  return reshape(realValues(levels, blocked, unsqueeze(scale, axis + 1), zeros, bits), shape);
}

// The range always includes zero, so that zero is exact.
Scaling dynamicScaling(const OnnxNode& node, Value x) {
  const Value isReal = node.settings().realTokens;
  const auto extreme = [&](Op op) {
    // Rows first, so that replicas have little to exchange, and padding need not be computed.
    Value rows = x.rank() > 1 ? reduce(op, x, x.rank() > 3 ? range(1, x.rank()) : Ints{x.rank() - 1}) : x;
    const bool hasTokens = isReal && x.rank() == 3 && sublist(x.shape(), 0, 2) == isReal.shape();
    if (hasTokens) rows = select(unsqueeze(isReal, 2), rows, 0.0);
    return reshape(reduce(op, rows, range(0, x.rank())), {});
  };
  const Value lowest = minimum(extreme(Op::ReduceMin), 0.0);
  const Value width = maximum(extreme(Op::ReduceMax), 0.0) - lowest;
  const Value scale = select(equal(width, 0.0), 1.0, width / 255.0);
  return {withoutGradient(scale), withoutGradient(clamp(nearestInteger(-lowest / scale), 0, 255))};
}

Value roundDynamically(const OnnxNode& node, Value x) {
  const Scaling scaling = dynamicScaling(node, x);
  return dequantise(quantise(x, scaling, DType::U8), scaling);
}

Value floatLevels(const Item& levels) {
  return levels.twin.levels ? levels.twin.levels : cast(levels.asTensor(), DType::F32);
}

bool movesLevels(const NodeRecord& node) {
  return node.is({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", "GatherElements",
                  "Slice", "Split", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"});
}

void passTwinsOn(const NodeRecord& node, const Items& inputs, std::vector<std::optional<Item>>& results,
                 const std::function<std::vector<std::optional<Item>>(Items)>& lower) {
  const auto first =
      std::ranges::find_if(inputs, [](const Item& item) { return item.twin.levels || item.twin.shadow; });
  const bool picks = node.is({"Concat", "Pad", "Where", "MaxPool", "Relu", "Clip", "Max", "Min", "Resize", "Cast"});
  if (first == inputs.end() || !(movesLevels(node) || picks)) return;
  const Item::Twin& twin = first->twin;
  // Packed bytes have another shape than their shadow, which whatever reads them works out.
  if (twin.shadow && twin.shadow.size() != first->tensor.size()) return void(results.at(0).value().twin = twin);
  Items floats = inputs;
  for (Item& item : floats) {
    if (!item.tensor || item.tensor.dtype() != first->tensor.dtype()) continue;
    item = {item.twin.shadow ? item.twin.shadow : floatLevels(item)};
  }
  const std::vector<std::optional<Item>> twins = lower(floats);
  for (size_t i = 0; i < results.size() && i < twins.size(); ++i) {
    if (!results[i] || !twins[i] || !twins[i]->tensor || !isFloat(twins[i]->tensor.dtype())) continue;
    Item& result = *results[i];
    const Value moved = twins[i]->tensor;
    if (twin.shadow) {
      result.twin = {.shadow = moved, .range = twin.range};
    } else if (isFloat(result.tensor.dtype())) {
      result.tensor = moved;
    } else {
      // Interpolation gives fractions, which the runtime cuts off.
      result.twin.levels = node.is({"Resize"}) ? rounded(cast(cast(moved, DType::I32), moved.dtype()), moved) : moved;
    }
  }
}

}  // namespace onnxfit::onnx
