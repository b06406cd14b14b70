// Linear quantization: real = (integer - zero point) * scale. Rounding is flat, so no gradient passes through it.
#include <algorithm>
#include <cmath>

#include "onnx/expect.h"
#include "onnx/operators/families.h"
#include "onnx/operators/formulas.h"
#include "onnx/packed.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

/// Products of 8-bit differences stay below 2^16, so float32 adds up this many of them exactly.
constexpr int64_t kExactTerms = 256;

/// Lines up a scale or a zero point with `x`. It has one number for all of `x`, or for each slice or block of `axis`.
Value spread(Value parameter, Value x, int64_t axis, int64_t blockSize = 0) {
  if (parameter.size() == 1) return reshape(parameter, {});
  axis = wrapAxis(axis, x.rank());
  const int64_t size = x.dim(axis);
  blockSize = std::min(blockSize, std::max<int64_t>(size, 1));
  const Shape expected = blockSize > 0 ? replaced(x.shape(), axis, ceilDiv(size, blockSize)) : Shape{size};
  if (parameter.shape() != expected) {
    reject("a scale or zero point for {} must be one number or {}, but is {}", toString(x.shape()), toString(expected),
           toString(parameter.shape()));
  }
  if (blockSize > 0) return gather(parameter, iota(x.graph(), {size}, 0) / static_cast<double>(blockSize), axis);
  return reshape(parameter, replaced(Shape(x.rank(), 1), axis, size));
}

/// A scale or a zero point as a float. An absent one is 0.
Value parameterAt(const OnnxNode& node, size_t position, DType dtype = DType::F32) {
  return cast(node.inputOr(position, 0), dtype);
}

/// Rounds a number of steps, moves it by the zero point, and saturates it.
Value toIntegers(Value steps, Value zeroPoint, DType dtype) {
  if (!isInteger(dtype) || byteSize(dtype) > 2) reject("cannot quantize to {}", nameOf(dtype));
  const double levels = std::exp2(8 * byteSize(dtype));
  const double lowest = isSignedInteger(dtype) ? -levels / 2 : 0;
  return cast(clamp(nearestInteger(steps) + cast(zeroPoint, steps.dtype()), lowest, lowest + levels - 1), dtype);
}

Value alongNamedAxis(const OnnxNode& node, Value parameter) {
  return spread(parameter, node.input(0), node.integer("axis", 1), node.integer("block_size", 0));
}

Value quantizeLinear(const OnnxNode& node) {
  // "saturate" concerns 8-bit floats, and the division is never less precise than float32.
  node.ignore({"saturate", "precision"});
  const DType named = node.integer("output_dtype", 0) != 0 ? node.dtype("output_dtype") : DType::U8;
  const Value scale = node.input(1).dtype() == DType::F64 ? node.input(1) : cast(node.input(1), DType::F32);
  return toIntegers(cast(node.input(0), scale.dtype()) / alongNamedAxis(node, scale),
                    alongNamedAxis(node, parameterAt(node, 2)), node.hasInput(2) ? node.input(2).dtype() : named);
}

Value dequantizeLinear(const OnnxNode& node) {
  const bool namesType = node.integer("output_dtype", 0) != 0;
  const DType dtype = namesType ? computeType(node.dtype("output_dtype")) : node.input(1).dtype();
  const Value scale = cast(node.input(1), dtype);
  const Value steps = cast(node.input(0), scale.dtype()) - alongNamedAxis(node, parameterAt(node, 2, scale.dtype()));
  return steps * alongNamedAxis(node, scale);
}

// The range always includes zero, so that zero is exact.
Values dynamicQuantizeLinear(const OnnxNode& node) {
  const Value x = node.input(0);
  const auto extreme = [&](Op op) { return reshape(reduce(op, x, range(0, x.rank())), {}); };
  const Value lowest = minimum(extreme(Op::ReduceMin), 0.0);
  const Value width = maximum(extreme(Op::ReduceMax), 0.0) - lowest;
  const Value scale = select(equal(width, 0.0), 1.0, width / 255.0);
  const Value zeroPoint = toIntegers(-lowest / scale, fullLike(scale, 0), DType::U8);
  return {toIntegers(x / scale, zeroPoint, DType::U8), scale, zeroPoint};
}

Value bytesAt(const OnnxNode& node, size_t position) {
  const Value x = node.input(position);
  if (x.dtype() != DType::I8 && x.dtype() != DType::U8) {
    reject("input {} must be int8 or uint8, but is {}", position, nameOf(x.dtype()));
  }
  return cast(x, DType::F32);
}

/// Adds up `product(start, count)` in int32, over pieces of an inner axis. Floats have the fast kernels.
template <class Product>
Value sumOfPieces(int64_t size, int64_t pieceSize, Product product) {
  const auto piece = [&](int64_t start) { return cast(product(start, std::min(pieceSize, size - start)), DType::I32); };
  checkTurns(size / pieceSize);
  Value sums = piece(0);
  for (int64_t start = pieceSize; start < size; start += pieceSize) sums = sums + piece(start);
  return sums;
}

/// A vector of parameters of a product's left operand has one for each row.
Value perRow(Value parameter) {
  return parameter.rank() == 1 && parameter.size() > 1 ? unsqueeze(parameter, 1) : parameter;
}
Value scalarIfSingle(Value parameter) { return parameter.size() == 1 ? reshape(parameter, {}) : parameter; }

Value exactMatMul(const OnnxNode& node, Value a, Value aZero, Value b, Value bZero) {
  a = a - perRow(scalarIfSingle(aZero));
  b = b - scalarIfSingle(bZero);
  const int64_t inner = std::max<int64_t>(b.rank() - 2, 0);
  if (a.dim(-1) != b.dim(inner)) reject("cannot multiply shapes {} and {}", toString(a.shape()), toString(b.shape()));
  return sumOfPieces(a.dim(-1), kExactTerms, [&](int64_t start, int64_t count) {
    const Values pieces = {sliceAxis(a, a.rank() - 1, start, count), sliceAxis(b, inner, start, count)};
    return node.lowerAs("MatMul", pieces);
  });
}

Value exactConv(const OnnxNode& node, Value x, Value xZero, Value w, Value wZero) {
  const int64_t groups = node.integer("group", 1);
  if (x.rank() < 3 || w.rank() != x.rank() || w.size() == 0 || groups < 1 || x.dim(1) % groups != 0 ||
      x.dim(1) / groups != w.dim(1)) {
    reject("weights {} in {} groups do not fit the input {}", toString(w.shape()), groups, toString(x.shape()));
  }
  const int64_t taps = elementCount(w.shape(), 2, w.rank());
  const DType working = taps <= kExactTerms ? DType::F32 : DType::F64;
  const Value grouped = reshape(cast(x - spread(xZero, x, 1), working),
                                joined({x.dim(0), groups, w.dim(1)}, sublist(x.shape(), 2, x.rank())));
  w = cast(w - spread(wZero, w, 0), working);
  return sumOfPieces(w.dim(1), std::max<int64_t>(kExactTerms / taps, 1), [&](int64_t start, int64_t count) {
    const Value channels = reshape(sliceAxis(grouped, 2, start, count), replaced(x.shape(), 1, groups * count));
    return node.lowerAs("Conv", {channels, sliceAxis(w, 1, start, count)});
  });
}

using ExactProduct = Value (*)(const OnnxNode&, Value, Value, Value, Value);

template <ExactProduct kProduct>
Value integerProduct(const OnnxNode& node) {
  return kProduct(node, bytesAt(node, 0), parameterAt(node, 2), bytesAt(node, 1), parameterAt(node, 3));
}

// The QLinear operators take two operands, each followed by its scale and zero point, and then those of the result.
Value requantize(const OnnxNode& node, Value sums, Value scale) {
  const Value steps = cast(sums, scale.dtype()) * (scale / scalarIfSingle(node.input(6)));
  return toIntegers(steps, scalarIfSingle(node.input(7)), node.input(7).dtype());
}

Value qLinearMatMul(const OnnxNode& node) {
  const Value sums = exactMatMul(node, bytesAt(node, 0), parameterAt(node, 2), bytesAt(node, 3), parameterAt(node, 5));
  return requantize(node, sums, perRow(scalarIfSingle(node.input(1))) * scalarIfSingle(node.input(4)));
}

Value qLinearConv(const OnnxNode& node) {
  Value sums = exactConv(node, bytesAt(node, 0), parameterAt(node, 2), bytesAt(node, 3), parameterAt(node, 5));
  if (node.hasInput(8)) sums = sums + spread(node.input(8), sums, 1);
  return requantize(node, sums, reshape(node.input(1), {}) * spread(node.input(4), sums, 1));
}

/// MatMulNBits' operands may come flat or with an axis for the blocks.
Value inputShaped(const OnnxNode& node, size_t position, const Shape& shape, std::string_view name) {
  const Value x = node.input(position);
  if (x.size() != elementCount(shape)) {
    reject("{} must have {} elements, but has shape {}", name, elementCount(shape), toString(x.shape()));
  }
  return reshape(x, shape);
}

/// One for each of the `scales`, which are [N, blocks, 1]. They are packed like the weights, or floats.
Operand blockZeroPoints(const OnnxNode& node, Value scales, int64_t bits) {
  if (!node.hasInput(3)) return 1 << (bits - 1);
  if (node.input(3).dtype() != DType::U8)
    return cast(inputShaped(node, 3, scales.shape(), "zero_points"), scales.dtype());
  const Value packed = inputShaped(node, 3, {scales.dim(0), ceilDiv(scales.dim(1) * bits, 8)}, "zero_points");
  return cast(unsqueeze(sliceAxis(unpackRows(packed, bits), 1, 0, scales.dim(1)), 2), scales.dtype());
}

// Interleaving the numbers of each byte would be slow. So each position in a byte makes a matrix of its own, which
// meets every second or fourth column of A.
Value matMulNBits(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t bits = node.integer("bits", 4);
  const int64_t blockSize = node.integer("block_size");
  if (bits != 2 && bits != 4 && bits != 8) reject("bits must be 2, 4 or 8, not {}", bits);
  if (blockSize < 8 || blockSize % 8 != 0 || blockSize > (1 << 24)) reject("block_size cannot be {}", blockSize);
  node.ignore({"accuracy_level"});  // It allows less precision than float32, and does not demand it.
  if (node.flag("weight_prepacked"))
    reject("prepacked weights are not supported. Quantize the model without prepacking.");
  if (node.hasInput(4)) reject("the input g_idx is not supported. Quantize the model without reordering.");
  if (node.input(1).dtype() != DType::U8) reject("B must be uint8, but is {}", nameOf(node.input(1).dtype()));
  if (x.rank() == 0 || x.dim(-1) != node.integer("K")) {
    reject("A has shape {}, which does not end in K = {}", toString(x.shape()), node.integer("K"));
  }
  const int64_t perByte = 8 / bits;
  const int64_t blocks = ceilDiv(x.dim(-1), blockSize);
  const Value bytes = inputShaped(node, 1, {node.integer("N"), blocks, blockSize / perByte}, "B");
  const Value scales = inputShaped(node, 2, {bytes.dim(0), blocks, 1}, "scales");
  const Operand zeroPoints = blockZeroPoints(node, scales, bits);

  const Value rows = flatten(x, x.rank() - 1);
  const Value padded = pad(rows, {0, 0}, {1, 1}, {rows.dim(0), blocks * blockSize});
  const int64_t width = padded.dim(1) / perByte;
  const Value byPosition = flatten(transposeMatrix(reshape(padded, {rows.dim(0), width, perByte})), 1);
  Value sum;
  for (int64_t position = 0; position < perByte; ++position) {
    const Value weights = (cast(bitField(bytes, bits, position), scales.dtype()) - zeroPoints) * scales;
    const Value product =
        matmul(sliceAxis(byPosition, 1, position * width, width), transposeMatrix(flatten(weights, 1)));
    sum = sum ? sum + product : product;
  }
  if (node.hasInput(5)) sum = sum + withShape(node.input(5), {sum.dim(1)}, "bias");
  return reshape(sum, replaced(x.shape(), x.rank() - 1, sum.dim(1)));
}

}  // namespace

Operators quantizationOperators() {
  return {
      {"ConvInteger", integerProduct<exactConv>, "-"},
      {"DequantizeLinear", dequantizeLinear, "-"},
      {"DynamicQuantizeLinear", dynamicQuantizeLinear, "-"},
      {"MatMulInteger", integerProduct<exactMatMul>, "-"},
      {"QLinearConv", qLinearConv, "-"},
      {"QLinearMatMul", qLinearMatMul, "-"},
      {"QuantizeLinear", quantizeLinear, "-"},
      {"com.microsoft.MatMulNBits", matMulNBits, "d----w"},
  };
}

}  // namespace onnxfit::onnx
