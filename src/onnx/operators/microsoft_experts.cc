// A mixture of experts. Shapes cannot follow the routing, so every expert computes every row, and the gates choose.
#include "ir/composites.h"
#include "onnx/expect.h"
#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

/// [rows, experts], and zero but for each row's k likeliest.
Value gatesOf(const OnnxNode& node, Value scores) {
  const int64_t k = node.integer("k", 1);
  if (k < 1 || k > scores.dim(1)) reject("k is {}, but there are {} experts", k, scores.dim(1));
  const Value places = argSort(argSort(scores, 1, /*descending=*/true), 1, /*descending=*/false);
  const Value gates = select(less(places, static_cast<double>(k)), softmax(scores, 1), 0.0);
  return node.flag("normalize_routing_weights") ? gates / sum(gates, {1}) : gates;
}

/// [experts, rows, outputs], with the weights at `position` and their bias after them.
Value expertLayer(const OnnxNode& node, size_t position, Value x) {
  const Value weights = withRank(node.input(position), 3, "the experts' weights");
  const Value y = matmul(x, transposeMatrix(weights));
  if (!node.hasInput(position + 1)) return y;
  return y + unsqueeze(withShape(node.input(position + 1), {weights.dim(0), weights.dim(1)}, "the experts' bias"), 1);
}

Value swiglu(const OnnxNode& node, Value gate, Value linear) {
  if (node.has("swiglu_limit")) {
    const double limit = node.real("swiglu_limit", 0);
    gate = minimum(gate, limit);
    linear = minimum(maximum(linear, -limit), limit);
  }
  return gate * sigmoid(node.real("activation_alpha", 1) * gate) * (linear + node.real("activation_beta", 0));
}

Value expertFeatures(const OnnxNode& node, Value x) {
  const std::string activation = node.text("activation_type", "relu");
  const int64_t fusion = node.integer("swiglu_fusion", 0);
  const Value h = expertLayer(node, 2, x);
  if (activation == "swiglu" && fusion == 0 && node.hasInput(6)) return swiglu(node, h, expertLayer(node, 6, x));
  if (activation == "swiglu") {
    const int64_t half = h.dim(2) / 2;
    return fusion == 2 ? swiglu(node, sliceAxis(h, 2, 0, half), sliceAxis(h, 2, half, half))
                       : swiglu(node, sliceAxis(h, 2, 0, half, 2), sliceAxis(h, 2, 1, half, 2));
  }
  node.ignore({"activation_alpha", "activation_beta", "swiglu_limit"});
  const Value active = activation == "relu"       ? maximum(h, 0.0)
                       : activation == "gelu"     ? gelu(h, /*tanhForm=*/true)
                       : activation == "silu"     ? h * sigmoid(h)
                       : activation == "identity" ? h
                                                  : Value();
  if (!active) reject("activation_type \"{}\" is not supported", activation);
  return node.hasInput(6) ? active * expertLayer(node, 6, x) : active;
}

Value mixtureOfExperts(const OnnxNode& node) {
  for (const char* name : {"use_sparse_mixer", "swiglu_limit_after_activation"}) {
    if (node.flag(name)) reject("attribute \"{}\" is not supported", name);
  }
  const Value x = node.input(0);
  const Value rows = flatten(x, wrapAxis(-1, x.rank()));
  const Value gates = gatesOf(node, withShape(node.input(1), {rows.dim(0), node.input(2).dim(0)}, "router_probs"));
  const Value results = expertLayer(node, 4, expertFeatures(node, rows));
  return reshape(sum(results * unsqueeze(transposeMatrix(gates), 2), {0}), x.shape());
}

}  // namespace

Operators microsoftExpertOperators() { return {{"com.microsoft.MoE", mixtureOfExperts, "ddw"}}; }

}  // namespace onnxfit::onnx
