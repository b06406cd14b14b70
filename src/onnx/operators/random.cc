// Operators that draw random numbers. They follow the run's seed, so their own `seed` attributes are ignored.
#include <numbers>

#include "ir/composites.h"
#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

DType resultType(const OnnxNode& node, DType fallback) {
  return computeType(node.has("dtype") ? node.dtype("dtype") : fallback);
}

Value draws(const OnnxNode& node, const Shape& shape, DType dtype) {
  node.ignore({"seed"});
  return cast(node.random(shape), dtype);
}

Value uniform(const OnnxNode& node, const TensorType& type) {
  const double low = node.real("low", 0);
  return low + (node.real("high", 1) - low) * draws(node, type.shape, type.dtype);
}

// The Box-Muller transform. Its pairs lie on the last axis, so that the first one is still the batch.
Value normal(const OnnxNode& node, const TensorType& type) {
  const Value pairs = draws(node, joined(type.shape, {2}), type.dtype);
  const auto draw = [&](int64_t which) { return reshape(sliceAxis(pairs, type.rank(), which, 1), type.shape); };
  const Value standard = sqrt(-2.0 * log1p(-draw(0))) * cos(2 * std::numbers::pi * draw(1));
  return node.real("mean", 0) + node.real("scale", 1) * standard;
}

using Distribution = Value (*)(const OnnxNode&, const TensorType&);

template <Distribution kDraw>
Value ofShape(const OnnxNode& node) {
  return kDraw(node, {resultType(node, DType::F32), node.attribute("shape").ints});
}

template <Distribution kDraw>
Value likeInput(const OnnxNode& node) {
  return kDraw(node, {resultType(node, node.input(0).dtype()), node.input(0).shape()});
}

Value bernoulli(const OnnxNode& node, const TensorType& type) {
  return cast(less(draws(node, type.shape, node.input(0).dtype()), node.input(0)), type.dtype);
}

// Each sample is the first class at which the cumulative probability passes a uniform number.
Value multinomial(const OnnxNode& node) {
  const Value logits = node.input(0);
  if (logits.rank() != 2) reject("the input must be [batch, classes], but is {}", toString(logits.shape()));
  const Value cumulative = unsqueeze(cumSum(softmax(logits, 1), 1), 1);
  const Value levels = draws(node, {logits.dim(0), node.integer("sample_size", 1), 1}, logits.dtype());
  // Rounding leaves the last sum a little off 1.
  const Value passed = less(levels * sliceAxis(cumulative, 2, logits.dim(1) - 1, 1), cumulative);
  return cast(squeeze(argMax(cast(passed, DType::F32), 2), 2), resultType(node, DType::I32));
}

}  // namespace

Operators randomOperators() {
  return {
      {"Bernoulli", likeInput<bernoulli>, "-"}, {"Multinomial", multinomial, "-"},
      {"RandomNormal", ofShape<normal>, "-"},   {"RandomNormalLike", likeInput<normal>, "-"},
      {"RandomUniform", ofShape<uniform>, "-"}, {"RandomUniformLike", likeInput<uniform>, "-"},
  };
}

}  // namespace onnxfit::onnx
