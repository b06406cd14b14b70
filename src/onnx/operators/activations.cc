#include "ir/composites.h"
#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

Value relu(const OnnxNode& node) { return maximum(node.input(0), 0.0); }
Value geluOperator(const OnnxNode& node) { return gelu(node.input(0), node.text("approximate", "none") == "tanh"); }
Value softplusOperator(const OnnxNode& node) { return softplus(node.input(0)); }

Value leakyRelu(const OnnxNode& node) {
  const Value x = node.input(0);
  return select(less(0.0, x), x, node.real("alpha", 0.01F) * x);
}

// Until opset 13, the softmax family worked on all the axes from `axis` on, taken together.
template <Value (*kFunction)(Value, int64_t)>
Value alongAxis(const OnnxNode& node) {
  const Value x = node.input(0);
  if (node.opset() >= 13) return kFunction(x, node.axis(-1));
  const int64_t axis = node.axis(1);
  return reshape(kFunction(reshape(x, joined(sublist(x.shape(), 0, axis), {flatten(x, axis).dim(1)})), axis),
                 x.shape());
}

Values dropout(const OnnxNode& node) {
  const Value x = node.input(0);
  const Mode mode = node.settings().mode;
  // A node that says whether it is on is believed. One that does not is on for training only.
  const bool isOn = node.hasInput(2) ? node.knownScalar(2).integer(0) != 0 : mode == Mode::Training;
  const bool active = isOn && mode != Mode::Inference;
  const double ratio = !active ? 0 : node.hasInput(1) ? node.knownScalar(1).real(0) : node.real("ratio", 0.5);
  if (!(ratio >= 0 && ratio < 1)) reject("the ratio {} is not in [0, 1)", ratio);
  if (ratio == 0) return {x, full(node.graph(), {DType::Bool, x.shape()}, 1)};
  const Value kept = lessEqual(ratio, node.random(x.shape()));
  return {select(kept, x * (1 / (1 - ratio)), 0.0), kept};
}

}  // namespace

Operators activationOperators() {
  return {
      {"Dropout", dropout, "p-"},
      {"Gelu", geluOperator},
      {"LeakyRelu", leakyRelu},
      {"LogSoftmax", alongAxis<logSoftmax>},
      {"Relu", relu},
      {"Softmax", alongAxis<softmax>},
      {"Softplus", softplusOperator},
  };
}

}  // namespace onnxfit::onnx
