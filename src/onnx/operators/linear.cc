#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

// A vector is a matrix of one row or column, and that axis is dropped again.
Value matMul(const OnnxNode& node) {
  const Value a = node.input(0);
  const Value b = node.input(1);
  Value product = matmul(a.rank() == 1 ? unsqueeze(a, 0) : a, b.rank() == 1 ? unsqueeze(b, 1) : b);
  if (a.rank() == 1) product = squeeze(product, product.rank() - 2);
  return b.rank() == 1 ? squeeze(product, product.rank() - 1) : product;
}

Value gemm(const OnnxNode& node) {
  const auto operand = [&](size_t position, const char* transposed) {
    return node.flag(transposed) ? transposeMatrix(node.input(position)) : node.input(position);
  };
  const auto scaled = [&](Value x, const char* factor) {
    return node.real(factor, 1) == 1 ? x : node.real(factor, 1) * x;
  };
  const Value product = scaled(matmul(operand(0, "transA"), operand(1, "transB")), "alpha");
  return node.hasInput(2) && node.real("beta", 1) != 0 ? product + scaled(node.input(2), "beta") : product;
}

}  // namespace

Operators linearOperators() {
  return {
      {"Gemm", gemm, "w"},
      {"MatMul", matMul, "w"},
  };
}

}  // namespace onnxfit::onnx
