// The operators between floats and levels, and the integer products. onnx/expansion.cc reads the other quantised
// operators in terms of these.
#include <algorithm>

#include "onnx/expansion.h"
#include "onnx/levels.h"
#include "onnx/operators/families.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

/// Products of 8-bit differences stay below 2^16, so float32 adds up this many of them exactly.
constexpr int64_t kExactTerms = 256;

/// An absent one is 0.
Value zeroPointAt(const OnnxNode& node, size_t position, DType dtype = DType::F32) {
  return node.hasInput(position) ? cast(floatLevels(node.item(position)), dtype) : full(node.graph(), {dtype, {}}, 0);
}

Scaling scalingOf(const OnnxNode& node, DType dtype) {
  return {cast(node.input(1), dtype), zeroPointAt(node, 2, dtype), node.ints(kScaleAxes, {node.integer("axis", 1)}),
          node.integer("block_size", 0)};
}

Items quantizeLinear(const OnnxNode& node) {
  // "saturate" concerns 8-bit floats, and the division is never less precise than float32.
  node.ignore({"saturate", "precision"});
  const DType named = node.integer("output_dtype", 0) != 0 ? node.dtype("output_dtype") : DType::U8;
  const Scaling scaling = scalingOf(node, node.input(1).dtype() == DType::F64 ? DType::F64 : DType::F32);
  return {quantise(node.input(0), scaling, node.hasInput(2) ? node.input(2).dtype() : named)};
}

Value dequantizeLinear(const OnnxNode& node) {
  const bool namesType = node.integer("output_dtype", 0) != 0;
  return dequantise(node.item(0),
                    scalingOf(node, namesType ? computeType(node.dtype("output_dtype")) : node.input(1).dtype()));
}

Items dynamicQuantizeLinear(const OnnxNode& node) {
  const Scaling scaling = dynamicScaling(node, node.input(0));
  return {quantise(node.input(0), scaling, DType::U8),
          {scaling.scale},
          {.tensor = cast(scaling.zero, DType::U8), .twin = {.levels = scaling.zero}}};
}

Value bytesAt(const OnnxNode& node, size_t position) {
  const Value x = node.input(position);
  if (x.dtype() != DType::I8 && x.dtype() != DType::U8) {
    reject("input {} must be int8 or uint8, but is {}", position, nameOf(x.dtype()));
  }
  return floatLevels(node.item(position));
}

/// Adds up `product(start, count)` in int32, over pieces of an inner axis. Floats have the fast kernels. The gradient
/// is that of the whole product.
template <class Product>
Item sumOfPieces(int64_t size, int64_t pieceSize, Product product) {
  const auto piece = [&](int64_t start) { return cast(product(start, std::min(pieceSize, size - start)), DType::I32); };
  checkTurns(size / pieceSize);
  Value sums = piece(0);
  for (int64_t start = pieceSize; start < size; start += pieceSize) sums = sums + piece(start);
  return {.tensor = sums, .twin = {.levels = rounded(cast(sums, DType::F32), cast(product(0, size), DType::F32))}};
}

Items matMulInteger(const OnnxNode& node) {
  const auto zeroPoint = [&](size_t position) {
    const Value zero = zeroPointAt(node, position);
    return zero.size() == 1 ? reshape(zero, {}) : zero.rank() == 1 && position == 2 ? unsqueeze(zero, 1) : zero;
  };
  const Value a = bytesAt(node, 0) - zeroPoint(2);
  const Value b = bytesAt(node, 1) - zeroPoint(3);
  const int64_t inner = std::max<int64_t>(b.rank() - 2, 0);
  if (a.dim(-1) != b.dim(inner)) reject("cannot multiply shapes {} and {}", toString(a.shape()), toString(b.shape()));
  return {sumOfPieces(a.dim(-1), kExactTerms, [&](int64_t start, int64_t count) {
    return node.lowerAs("MatMul", {sliceAxis(a, a.rank() - 1, start, count), sliceAxis(b, inner, start, count)});
  })};
}

Items convInteger(const OnnxNode& node) {
  const Value x = bytesAt(node, 0);
  Value w = bytesAt(node, 1);
  const int64_t groups = node.integer("group", 1);
  if (x.rank() < 3 || w.rank() != x.rank() || w.size() == 0 || groups < 1 || x.dim(1) % groups != 0 ||
      x.dim(1) / groups != w.dim(1)) {
    reject("weights {} in {} groups do not fit the input {}", toString(w.shape()), groups, toString(x.shape()));
  }
  const int64_t taps = elementCount(w.shape(), 2, w.rank());
  const DType working = taps <= kExactTerms ? DType::F32 : DType::F64;
  const Value grouped = reshape(cast(x - spread(zeroPointAt(node, 2), x.shape(), {1}), working),
                                joined({x.dim(0), groups, w.dim(1)}, sublist(x.shape(), 2, x.rank())));
  w = cast(w - spread(zeroPointAt(node, 3), w.shape(), {0}), working);
  return {sumOfPieces(w.dim(1), std::max<int64_t>(kExactTerms / taps, 1), [&](int64_t start, int64_t count) {
    const Value channels = reshape(sliceAxis(grouped, 2, start, count), replaced(x.shape(), 1, groups * count));
    return node.lowerAs("Conv", {channels, sliceAxis(w, 1, start, count)});
  })};
}

}  // namespace

Operators quantizationOperators() {
  return {
      {"ConvInteger", convInteger, "-"},
      {"DequantizeLinear", dequantizeLinear, "p-"},
      {"DynamicQuantizeLinear", dynamicQuantizeLinear, "p"},
      {"MatMulInteger", matMulInteger, "-"},
      {"QuantizeLinear", quantizeLinear, "p-"},
      {"com.microsoft.DequantizeLinear", dequantizeLinear, "p-"},
      {"com.microsoft.QuantizeLinear", quantizeLinear, "p-"},
  };
}

}  // namespace onnxfit::onnx
