#include "onnx/expect.h"
#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

// A vector is a matrix of one row or column, and that axis is dropped again.
Value multiply(Value a, Value b) {
  Value product = matmul(a.rank() == 1 ? unsqueeze(a, 0) : a, b.rank() == 1 ? unsqueeze(b, 1) : b);
  if (a.rank() == 1) product = squeeze(product, product.rank() - 2);
  return b.rank() == 1 ? squeeze(product, product.rank() - 1) : product;
}

Value matMul(const OnnxNode& node) { return multiply(node.input(0), node.input(1)); }

Value transposedIf(const OnnxNode& node, std::string_view flag, Value x) {
  return node.flag(flag) && x.rank() != 1 ? transposeMatrix(x) : x;
}

Value gemm(const OnnxNode& node) {
  const Value a = transposedIf(node, "transA", node.opset() < 29 ? withRank(node.input(0), 2, "A") : node.input(0));
  const Value b = transposedIf(node, "transB", withRank(node.input(1), 2, "B"));
  const auto scaled = [&](Value x, const char* factor) {
    return node.real(factor, 1) == 1 ? x : node.real(factor, 1) * x;
  };
  const Value product = scaled(multiply(a, b), "alpha");
  if (node.real("beta", 1) == 0 || !node.hasInput(2)) {
    node.ignoreInputs({2});
    return product;
  }
  return product + stretchedTo(scaled(node.input(2), "beta"), product.shape(), "C");
}

// Shapes cannot follow the routing, so every group multiplies every row, and each row picks among its products.
Value groupedMatMul(const OnnxNode& node) {
  const Value x = withRank(node.input(0), 2, "input");
  const Value weights = transposedIf(node, "transB", withRank(node.input(1), 3, "weights"));
  const Value groups = withShape(node.input(2), {x.dim(0), node.input(2).dim(-1)}, "group_indices");
  Value products = matmul(x, weights);
  if (node.hasInput(3)) {
    products = products + unsqueeze(withShape(node.input(3), {weights.dim(0), weights.dim(2)}, "bias"), 1);
  }
  const Value firstRows = indicesBelow(groups, weights.dim(0)) * static_cast<double>(x.dim(0));
  return gather(flatten(products, 2), firstRows + iota(node.graph(), groups.shape(), 0), 0);
}

/// Exchanges the first slice along `axis` with the one that `index` names, in each matrix.
Value swapWithFirst(Value matrices, int64_t axis, Value index) {
  const Value position = iota(matrices.graph(), matrices.shape(), axis);
  const Value isChosen = equal(position, index);
  const Value chosen = sum(select(isChosen, matrices, 0.0), {axis});
  return select(equal(position, 0.0), chosen, select(isChosen, sliceAxis(matrices, axis, 0, 1), matrices));
}

// Gaussian elimination. With complete pivoting a pivot is zero only if all that is left is, which keeps the gradient
// right at singular matrices.
Value determinant(const OnnxNode& node) {
  constexpr int64_t kLargest = 512;  // Every row adds its own nodes to the graph.
  const Value x = node.input(0);
  if (x.rank() < 2 || x.dim(-1) != x.dim(-2) || x.dim(-1) > kLargest) {
    reject("it needs square matrices of at most {} rows, but got {}", kLargest, toString(x.shape()));
  }
  const Shape batch = sublist(x.shape(), 0, x.rank() - 2);
  Value rest = reshape(x, {elementCount(batch), x.dim(-1), x.dim(-1)});
  Value product = full(node.graph(), {x.dtype(), {rest.dim(0), 1, 1}}, 1);
  for (int64_t size = x.dim(-1); size > 0; --size) {
    const Value largest = unsqueeze(argMax(flatten(abs(rest), 1), 1), 2);
    const Value row = largest / static_cast<double>(size);
    const Value column = largest - row * static_cast<double>(size);
    rest = swapWithFirst(swapWithFirst(rest, 1, row), 2, column);
    const auto block = [&](int64_t top, int64_t left) {
      return sliceAxis(sliceAxis(rest, 1, top, top == 0 ? 1 : size - 1), 2, left, left == 0 ? 1 : size - 1);
    };
    const Value pivot = block(0, 0);
    const Value isEven = equal(equal(row, 0.0), equal(column, 0.0));
    product = product * select(isEven, pivot, -pivot);
    if (size > 1) rest = block(1, 1) - block(1, 0) / select(equal(pivot, 0.0), 1.0, pivot) * block(0, 1);
  }
  return reshape(product, batch);
}

}  // namespace

Operators linearOperators() {
  return {
      {"Det", determinant},
      {"Gemm", gemm, "w"},
      {"GroupedMatMul", groupedMatMul, "ww-w"},
      {"MatMul", matMul, "w"},
  };
}

}  // namespace onnxfit::onnx
