// ONNX Runtime's operators on weights of a few bits, which have a scale for each block.
#include <algorithm>

#include "ir/composites.h"
#include "onnx/levels.h"
#include "onnx/operators/families.h"
#include "onnx/packed.h"

namespace onnxfit::onnx {
namespace {

/// These operands may come flat, or with an axis for the blocks.
Value inputShaped(const OnnxNode& node, size_t position, const Shape& shape, std::string_view name) {
  const Value x = node.input(position);
  if (x.size() != elementCount(shape)) {
    reject("{} must have {} elements, but has shape {}", name, elementCount(shape), toString(x.shape()));
  }
  return reshape(x, shape);
}

int64_t bitsOf(const OnnxNode& node) {
  const int64_t bits = node.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) reject("bits must be 2, 4 or 8, not {}", bits);
  return bits;
}

int64_t checkedBlockSize(int64_t size) {
  if (size < 8 || size % 8 != 0 || size > (1 << 24)) reject("block_size cannot be {}", size);
  return size;
}

/// One for each of the scales. They are floats, or packed like the weights, with each row in bytes of its own.
Value blockZeroPoints(const OnnxNode& node, Value scales, int64_t bits, double fallback) {
  if (!node.hasInput(3)) return full(node.graph(), {scales.dtype(), {}}, fallback);
  if (node.input(3).dtype() != DType::U8)
    return cast(inputShaped(node, 3, scales.shape(), "zero_points"), scales.dtype());
  const int64_t last = scales.rank() - 1;
  const Shape packed = replaced(scales.shape(), last, ceilDiv(scales.dim(last) * bits, 8));
  return cast(sliceAxis(unpack(inputShaped(node, 3, packed, "zero_points"), bits), last, 0, scales.dim(last)),
              scales.dtype());
}

Value bytesOf(const OnnxNode& node, const Shape& shape) {
  if (node.input(1).dtype() != DType::U8) reject("B must be uint8, but is {}", nameOf(node.input(1).dtype()));
  return inputShaped(node, 1, shape, "B");
}

/// The first input times a matrix, which may have more rows than that input has columns.
Value timesMatrix(const OnnxNode& node, int64_t depth, Value matrix) {
  const Value x = node.input(0);
  if (x.rank() == 0 || x.dim(-1) != depth)
    reject("A has shape {}, which does not end in K = {}", toString(x.shape()), depth);
  const Value rows = flatten(x, x.rank() - 1);
  const Value product = matmul(pad(rows, {0, 0}, {1, 1}, {rows.dim(0), matrix.dim(0)}), cast(matrix, x.dtype()));
  return reshape(product, replaced(x.shape(), x.rank() - 1, matrix.dim(1)));
}

Value matMulNBits(const OnnxNode& node) {
  const int64_t bits = bitsOf(node);
  const int64_t blockSize = checkedBlockSize(node.integer("block_size"));
  node.ignore({"accuracy_level"});  // It allows less precision than float32, and does not demand it.
  if (node.flag("weight_prepacked"))
    reject("prepacked weights are not supported. Quantize the model without prepacking.");
  if (node.hasInput(4)) reject("the input g_idx is not supported. Quantize the model without reordering.");
  const Shape blocks = {node.integer("N"), ceilDiv(elementCount({node.integer("K")}), blockSize)};
  Item levels = node.item(1);
  levels.tensor = bytesOf(node, {blocks[0], blocks[1] * blockSize * bits / 8});
  const Value scales = cast(inputShaped(node, 2, blocks, "scales"), DType::F32);
  const Value weights =
      dequantise(levels, {scales, blockZeroPoints(node, scales, bits, 1 << (bits - 1)), {1}, blockSize}, bits);
  const Value y = timesMatrix(node, node.integer("K"), transposeMatrix(weights));
  return node.hasInput(5) ? y + inputShaped(node, 5, {blocks[0]}, "bias") : y;
}

// The whole table is dequantised here, and `lookUpFirst` later narrows that to the rows that are needed.
Value gatherBlockQuantized(const OnnxNode& node) {
  const Value data = node.input(0);
  const bool isPacked = data.dtype() == DType::U8;
  if (!isPacked) node.ignore({"bits"});
  if (data.rank() == 0) reject("the data needs an axis");
  const int64_t bits = isPacked ? bitsOf(node) : 8;
  const Value scales = node.input(2);
  if (scales.rank() != data.rank()) reject("the scales must have {} axes, like the data", data.rank());
  const Scaling scaling = {scales,
                           blockZeroPoints(node, scales, bits, isPacked ? 1 << (bits - 1) : 0),
                           {node.integer("quantize_axis", 1)},
                           checkedBlockSize(node.integer("block_size", 128))};
  const Value table = dequantise(node.item(0), scaling, bits);
  const int64_t axis = wrapAxis(node.integer("gather_axis", 0), table.rank());
  return gather(table, wrapIndices(node.input(1), table.dim(axis)), axis);
}

/// What the 16 codes of bitsandbytes stand for. FP4 has a sign, two bits of exponent and one of mantissa. NF4 has
/// quantiles of the normal distribution (Dettmers et al., 2023).
Tensor codeBook(int64_t kind) {
  if (kind != 0 && kind != 1) reject("quant_type must be 0 for FP4 or 1 for NF4, not {}", kind);
  std::vector<double> codes = {-1.0,        -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343,
                               -0.09105004, 0.0,         0.07958030,  0.16093020,  0.24611230,  0.33791524,
                               0.44070983,  0.56261700,  0.72295684,  1.0};
  const std::array twelfths = {0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0};
  for (size_t i = 0; kind == 0 && i < codes.size(); ++i) codes[i] = twelfths[i % 8] / (i < 8 ? 12 : -12);
  return Tensor::ofReals({DType::F32, {16}}, codes);
}

// Its blocks run through the flattened matrix, and a byte has its first code in the upper half.
Value matMulBnb4(const OnnxNode& node) {
  node.ignore({"training_mode"});
  const int64_t blockSize = checkedBlockSize(node.integer("block_size"));
  const Shape shape = {node.integer("N"), node.integer("K")};
  const int64_t size = elementCount(shape);
  const int64_t blocks = ceilDiv(size, blockSize);
  const Value bytes = pad(bytesOf(node, {ceilDiv(size, 2)}), {0}, {1}, {blocks * blockSize / 2});
  const Value scales = cast(inputShaped(node, 2, {blocks, 1}, "absmax"), DType::F32);
  const Value all =
      dequantised(reshape(bytes, {blocks, blockSize / 2}), scales, fullLike(scales, 0),
                  {{"bits", int64_t{4}}, {"signed", int64_t{0}}, {"codes", codeBook(node.integer("quant_type"))}});
  const Value weights = reshape(sliceAxis(flat(all), 0, 0, size), shape);
  const bool isTransposed = node.flag("transB", true);
  return timesMatrix(node, shape[isTransposed ? 1 : 0], isTransposed ? transposeMatrix(weights) : weights);
}

}  // namespace

Operators microsoftBlockOperators() {
  return {
      {"com.microsoft.GatherBlockQuantized", gatherBlockQuantized, "w-"},
      {"com.microsoft.MatMulBnb4", matMulBnb4, "dw-"},
      {"com.microsoft.MatMulNBits", matMulNBits, "dw---w"},
  };
}

}  // namespace onnxfit::onnx
