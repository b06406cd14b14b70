// Pooling, and MaxUnpool.
#include <algorithm>

#include "onnx/operators/families.h"
#include "onnx/operators/formulas.h"
#include "onnx/operators/geometry.h"

namespace onnxfit::onnx {
namespace {

Geometry poolGeometry(const OnnxNode& node) {
  return {node, node.input(0).shape(), node.attribute("kernel_shape").ints};
}

const Node& pool(Op op, Value x, const Geometry& geometry) {
  Attributes attributes = geometry.attributes();
  attributes.set("window", geometry.window);
  return x.graph().add(op, {x}, attributes, {{x.dtype(), joined({x.dim(0), x.dim(1)}, geometry.output)}});
}

Values maxPool(const OnnxNode& node) {
  const Value x = node.input(0);
  const Node& pooled = pool(Op::MaxPool, x, poolGeometry(node));
  const bool isColumnMajor = node.flag("storage_order");
  if (!node.hasOutput(1)) return {pooled.result()};

  // ONNX's indices count through the whole tensor, with the spatial axes in either order.
  const Shape plane = sublist(x.shape(), 2, x.rank());
  Value position = cast(pooled.result(1), DType::I64);
  if (isColumnMajor) {
    const Shape reversed(plane.rbegin(), plane.rend());
    Ints order = range(0, std::ssize(plane));
    std::ranges::reverse(order);
    const Value columnMajor = transpose(reshape(iota(node.graph(), {elementCount(plane)}, 0), reversed), order);
    position = gather(reshape(columnMajor, {elementCount(plane)}), position, 0);
  }
  const Value planeNumber =
      iota(node.graph(), x.shape(), 0) * static_cast<double>(x.dim(1)) + iota(node.graph(), x.shape(), 1);
  return {pooled.result(), planeNumber * static_cast<double>(elementCount(plane)) + position};
}

Value averagePool(const OnnxNode& node) {
  const Value x = node.input(0);
  const Geometry geometry = poolGeometry(node);
  // The divisor is the same pool over ones: ones in the padding too, if that counts.
  Geometry counting = geometry;
  Shape ones = joined({1, 1}, spatialShape(x));
  for (size_t i = 0; i < geometry.window.size() && node.flag("count_include_pad"); ++i) {
    ones[i + 2] += geometry.padBegin[i] + geometry.padEnd[i];
    counting.padBegin[i] = 0;
  }
  const Value counts = pool(Op::SumPool, full(node.graph(), {x.dtype(), ones}, 1), counting).result();
  return pool(Op::SumPool, x, geometry).result() / counts;
}

/// The p-norm of the elements that `add` sums. Its gradient is 0 where they are all zero, as they often are after a
/// ReLU.
template <class Add>
Value norm(const OnnxNode& node, Add add) {
  const double p = node.opset() < 2 ? node.real("p", 2) : static_cast<double>(node.integer("p", 2));
  if (p <= 0) reject("p must be positive, but is {}", p);
  const Value x = node.input(0);
  return normRoot(add(p == 2 ? square(x) : pow(abs(x), p)), 1 / p);
}

Value lpPool(const OnnxNode& node) {
  return norm(node, [&](Value powers) { return pool(Op::SumPool, powers, poolGeometry(node)).result(); });
}

Value globalLpPool(const OnnxNode& node) {
  return norm(node, [](Value powers) { return sum(powers, range(2, powers.rank())); });
}

Value globalAveragePool(const OnnxNode& node) { return mean(node.input(0), range(2, node.input(0).rank())); }

Value globalMaxPool(const OnnxNode& node) {
  return reduce(Op::ReduceMax, node.input(0), range(2, node.input(0).rank()));
}

/// The indices count through the result. Without `output_shape`, that is the smallest tensor that pools to the input.
Value maxUnpool(const OnnxNode& node) {
  const Value x = node.input(0);
  const Geometry geometry(node, node.attribute("kernel_shape").ints);
  if (spatialShape(x).size() != geometry.window.size() || node.input(1).shape() != x.shape()) {
    reject("the window and the indices must fit the input {}", toString(x.shape()));
  }
  Shape shape = x.shape();
  for (int64_t i = 0; i < x.rank() - 2; ++i) {
    shape[i + 2] =
        (x.dim(i + 2) - 1) * geometry.strides[i] + geometry.extent(i) - geometry.padBegin[i] - geometry.padEnd[i];
  }
  if (node.hasInput(2)) shape = node.knownInts(2);
  const Value zeros = full(node.graph(), {x.dtype(), {elementCount(shape)}}, 0);
  return reshape(scatter(zeros, wrapIndices(node.input(1), zeros.size()), x, 0, "last"), shape);
}

}  // namespace

Operators poolingOperators() {
  return {
      {"AveragePool", averagePool},
      {"GlobalAveragePool", globalAveragePool},
      {"GlobalLpPool", globalLpPool},
      {"GlobalMaxPool", globalMaxPool},
      {"LpPool", lpPool},
      {"MaxPool", maxPool},
      {"MaxUnpool", maxUnpool, "d-"},
  };
}

}  // namespace onnxfit::onnx
