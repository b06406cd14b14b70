// Operators that make tensors out of nothing but settings.
#include <algorithm>
#include <cmath>

#include "base/limits.h"
#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

Value constantOperator(const OnnxNode& node) {
  if (node.has("value")) return constant(node.graph(), node.tensor("value"));
  if (node.has("value_int")) return reshape(constant(node.graph(), Ints{node.integer("value_int")}), {});
  if (node.has("value_ints")) return constant(node.graph(), node.attribute("value_ints").ints);
  if (node.has("value_float")) return full(node.graph(), {DType::F32, {}}, node.real("value_float", 0));
  if (!node.has("value_floats")) reject("string and sparse constants are not supported");
  const std::vector<double>& values = node.attribute("value_floats").reals;
  return constant(node.graph(), Tensor::ofReals({DType::F32, {std::ssize(values)}}, values));
}

Value constantOfShape(const OnnxNode& node) {
  const Tensor value = node.has("value") ? node.tensor("value") : Tensor::scalar(DType::F32, 0);
  return broadcast(reshape(constant(node.graph(), value), {}), node.knownInts(0));
}

Value rangeOperator(const OnnxNode& node) {
  node.ignore({"stash_type"});  // 16-bit floats are computed as float32 in any case.
  const double start = node.knownScalar(0).real(0);
  const double delta = node.knownScalar(2).real(0);
  const double count = std::max(std::ceil((node.knownScalar(1).real(0) - start) / delta), 0.0);
  if (!(count <= kMostElements)) reject("a range of {} elements is too long", count);
  const Value steps = iota(node.graph(), {static_cast<int64_t>(count)}, 0);
  return reshape(node.input(0), {}) + cast(steps, node.input(0).dtype()) * reshape(node.input(2), {});
}

Value shapeOperator(const OnnxNode& node) {
  const int64_t rank = node.input(0).rank();
  const auto clamped = [&](int64_t axis) { return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank); };
  const int64_t start = clamped(node.integer("start", 0));
  const int64_t end = std::max(start, clamped(node.integer("end", rank)));
  return constant(node.graph(), sublist(node.input(0).shape(), start, end));
}

Value sizeOperator(const OnnxNode& node) { return reshape(constant(node.graph(), Ints{node.input(0).size()}), {}); }

Value eyeLike(const OnnxNode& node) {
  const Shape& shape = node.input(0).shape();
  if (shape.size() != 2) reject("the input must be a matrix, but is {}", toString(shape));
  const Value diagonal = iota(node.graph(), shape, 1) - iota(node.graph(), shape, 0);
  const DType dtype = node.has("dtype") ? computeType(node.dtype("dtype")) : node.input(0).dtype();
  return cast(equal(diagonal, static_cast<double>(node.integer("k", 0))), dtype);
}

}  // namespace

Operators generatorOperators() {
  return {
      {"Constant", constantOperator, "-"}, {"ConstantOfShape", constantOfShape, "-"},
      {"EyeLike", eyeLike, "-"},           {"Range", rangeOperator, "-"},
      {"Shape", shapeOperator, "-"},       {"Size", sizeOperator, "-"},
  };
}

}  // namespace onnxfit::onnx
