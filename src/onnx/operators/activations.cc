#include "ir/composites.h"
#include "onnx/expect.h"
#include "onnx/operators/families.h"
#include "onnx/operators/formulas.h"

namespace onnxfit::onnx {
namespace {

Value relu(const OnnxNode& node) { return maximum(node.input(0), 0.0); }
Value softplusOperator(const OnnxNode& node) { return softplus(node.input(0)); }

Value geluOperator(const OnnxNode& node) {
  const std::string form = node.text("approximate", "none");
  if (form != "none" && form != "tanh") reject("approximate \"{}\" is not none or tanh", form);
  return gelu(node.input(0), form == "tanh");
}

Value leakyRelu(const OnnxNode& node) {
  const Value x = node.input(0);
  return select(less(0.0, x), x, node.real("alpha", 0.01F) * x);
}

Value parametricRelu(const OnnxNode& node) {
  const Value x = node.input(0);
  return select(less(0.0, x), x, broadcast(node.input(1), x.shape()) * x);
}

Value elu(const OnnxNode& node) { return exponentialUnit(node.input(0), node.real("alpha", 1), 1); }

Value celu(const OnnxNode& node) {
  const double alpha = node.real("alpha", 1);
  if (alpha == 0) reject("alpha must not be 0");
  return exponentialUnit(node.input(0), alpha, alpha);
}

Value selu(const OnnxNode& node) {
  return node.real("gamma", 1.05070102F) * exponentialUnit(node.input(0), node.real("alpha", 1.67326319F), 1);
}

Value hardSigmoid(const OnnxNode& node) {
  return clamp(node.real("alpha", 0.2F) * node.input(0) + node.real("beta", 0.5), 0, 1);
}

Value hardSwish(const OnnxNode& node) { return node.input(0) * clamp(node.input(0) * (1.0 / 6) + 0.5, 0, 1); }
Value mish(const OnnxNode& node) { return node.input(0) * tanh(softplus(node.input(0))); }
Value softsign(const OnnxNode& node) { return node.input(0) / (1.0 + abs(node.input(0))); }
Value swish(const OnnxNode& node) { return node.input(0) * sigmoid(node.real("alpha", 1) * node.input(0)); }

template <Value (*kGate)(const OnnxNode&)>
Value gatedLinearUnit(const OnnxNode& node) {
  return kGate(node) * withShape(node.input(1), node.input(0).shape(), "B");
}

Value thresholdedRelu(const OnnxNode& node) {
  return select(lessEqual(node.input(0), node.real("alpha", 1)), 0.0, node.input(0));
}

Value shrink(const OnnxNode& node) {
  // The attributes may be fractions even when the input holds integers.
  const DType dtype = node.input(0).dtype();
  const Value x = cast(node.input(0), isFloat(dtype) ? dtype : DType::F64);
  const double threshold = node.real("lambd", 0.5);
  const double bias = node.real("bias", 0);
  return cast(select(less(x, -threshold), x + bias, select(less(threshold, x), x - bias, 0.0)), dtype);
}

Value hardmax(Value x, int64_t axis) {
  return cast(equal(iota(x.graph(), x.shape(), axis), argMax(x, axis)), x.dtype());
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
  node.ignore({"seed"});
  // Without a training_mode input, the node is on for training only.
  const bool isOn = node.hasInput(2) ? node.knownScalar(2).integer(0) != 0 : mode == Mode::Training;
  const bool active = isOn && mode != Mode::Inference;
  if (!active) {
    node.ignore({"ratio"});
    node.ignoreInputs({1});
  }
  const double ratio = !active ? 0 : node.hasInput(1) ? node.knownScalar(1).real(0) : node.real("ratio", 0.5);
  if (!(ratio >= 0 && ratio < 1)) reject("the ratio {} is not in [0, 1)", ratio);
  if (ratio == 0) return {x, full(node.graph(), {DType::Bool, x.shape()}, 1)};
  const Value kept = lessEqual(ratio, node.random(x.shape()));
  return {select(kept, x * (1 / (1 - ratio)), 0.0), kept};
}

}  // namespace

Operators activationOperators() {
  return {
      {"Celu", celu},
      {"Dropout", dropout, "p-"},
      {"Elu", elu},
      {"GeGLU", gatedLinearUnit<geluOperator>},
      {"Gelu", geluOperator},
      {"HardSigmoid", hardSigmoid},
      {"HardSwish", hardSwish},
      {"Hardmax", alongAxis<hardmax>, "-"},
      {"LeakyRelu", leakyRelu},
      {"LogSoftmax", alongAxis<logSoftmax>},
      {"Mish", mish},
      {"PRelu", parametricRelu, "dw"},
      {"Relu", relu},
      {"Selu", selu},
      {"Shrink", shrink},
      {"Softmax", alongAxis<softmax>},
      {"Softplus", softplusOperator},
      {"Softsign", softsign},
      {"SwiGLU", gatedLinearUnit<swish>},
      {"Swish", swish},
      {"ThresholdedRelu", thresholdedRelu},
  };
}

}  // namespace onnxfit::onnx
