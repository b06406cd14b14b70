// The layers of linear-time language models, which carry a state from one call to the next.
#include "ir/attention.h"
#include "onnx/expect.h"
#include "onnx/operators/families.h"
#include "onnx/operators/heads.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

Value pastState(const OnnxNode& node, const Shape& shape) {
  const DType dtype = node.input(0).dtype();
  return node.hasInput(3) ? cast(withShape(node.input(3), shape, "past_state"), dtype)
                          : full(node.graph(), {dtype, shape}, 0);
}

// The kernel has a few taps, so a sum of shifted products fuses into one pass with the bias and the activation.
Values causalConvWithState(const OnnxNode& node) {
  const Value x = withRank(node.input(0), 3, "input");
  const int64_t channels = x.dim(1);
  const int64_t length = x.dim(2);
  const Value weight = withShape(node.input(1), {channels, 1, node.input(1).dim(-1)}, "weight");
  const Values taps = unstack(weight, 2);
  if (taps.empty()) reject("the kernel is empty");
  const int64_t dilation = node.integer("dilation", 1);
  if (dilation < 1 || dilation > INT32_MAX) reject("dilation must be a positive 32-bit number, but is {}", dilation);
  const int64_t memory = (std::ssize(taps) - 1) * dilation;
  const Value padded = concat({pastState(node, {x.dim(0), channels, memory}), x}, 2);
  Value y = x * taps.back();
  for (int64_t tap = 0; tap + 1 < std::ssize(taps); ++tap)
    y = y + sliceAxis(padded, 2, tap * dilation, length) * taps[tap];
  if (node.hasInput(2)) y = y + unsqueeze(withShape(node.input(2), {channels}, "bias"), 1);
  const std::string activation = node.text("activation", "none");
  if (activation != "none" && activation != "silu" && activation != "swish") {
    reject("activation \"{}\" is none of silu, swish and none", activation);
  }
  return {activation == "none" ? y : y * sigmoid(y), sliceAxis(padded, 2, length, memory)};
}

/// Queries, keys and values, with a head of keys for each head of values. With "v_num_heads", several heads of values
/// share a query and a key.
Values linearHeads(const OnnxNode& node) {
  const int64_t keyHeads = node.integer("kv_num_heads");
  const int64_t valueHeads = node.integer("v_num_heads", 0);
  const Value q = splitHeads(node.input(0), node.integer("q_num_heads"));
  const Value k = withShape(splitHeads(node.input(1), keyHeads), replaced(q.shape(), 1, keyHeads), "the key");
  const Value v = splitHeads(node.input(2), valueHeads == 0 ? keyHeads : valueHeads);
  withShape(v, {k.dim(0), v.dim(1), k.dim(2), v.dim(3)}, "the value");
  if (q.dim(1) % keyHeads != 0) reject("{} query heads cannot share {} key heads", q.dim(1), keyHeads);
  if (valueHeads == 0) return {q, k, v};
  if (q.dim(1) != keyHeads) reject("with v_num_heads, q_num_heads and kv_num_heads must be equal");
  return {repeatHeads(q, valueHeads), repeatHeads(k, valueHeads), v};
}

// For each head, a [key features, value features] matrix decays, is written to with k and v, and is read with q.
Values linearAttention(const OnnxNode& node) {
  node.ignore({"chunk_size"});  // A hint for kernels.
  const std::string rule = node.text("update_rule", "gated_delta");
  const bool gated = rule == "gated" || rule == "gated_delta";
  const bool delta = rule == "delta" || rule == "gated_delta";
  if (!gated && !delta && rule != "linear") reject("update_rule \"{}\" is not known", rule);
  if (gated != node.hasInput(4)) reject("update_rule \"{}\" {} decay", rule, gated ? "needs" : "takes no");
  if (delta != node.hasInput(5)) reject("update_rule \"{}\" {} beta", rule, delta ? "needs" : "takes no");

  const Values qkv = linearHeads(node);
  const Value q = qkv[0];
  const Value k = qkv[1];
  const Value v = qkv[2];
  const int64_t heads = k.dim(1);
  const double scale = scaleOrDefault(node, q);
  Value memory = pastState(node, {k.dim(0), heads, k.dim(3), v.dim(3)});
  if (q.dim(2) == 0) {
    node.ignoreInputs({4, 5});
    return {full(node.graph(), {q.dtype(), {q.dim(0), 0, q.dim(1) * v.dim(3)}}, 0), memory,
            sliceAxis(unsqueeze(memory, 1), 1, 0, 0)};
  }

  const auto rows = [](Value x) { return unstack(unsqueeze(x, 3), 2); };
  const Values queries = unstack(reshape(q, {q.dim(0), heads, q.dim(1) / heads, q.dim(2), q.dim(3)}), 3);
  const Values keys = rows(k);
  const Values values = rows(v);
  const Values decays = gated ? rows(stretchedTo(exp(splitHeads(node.input(4), heads)), k.shape(), "decay")) : Values();
  const Values betas =
      delta ? rows(stretchedTo(splitHeads(node.input(5), node.input(5).dim(-1)), replaced(k.shape(), 3, 1), "beta"))
            : Values();
  Values outputs;
  Values states;
  for (size_t time = 0; time < queries.size(); ++time) {
    if (gated) memory = memory * transposeMatrix(decays[time]);
    const Value written = delta ? betas[time] * (values[time] - matmul(keys[time], memory)) : values[time];
    memory = memory + transposeMatrix(keys[time]) * written;
    outputs.push_back(reshape(matmul(queries[time], memory), {q.dim(0), q.dim(1) * v.dim(3)}));
    states.push_back(memory);
  }
  return {stack(outputs, 1) * scale, memory, node.hasOutput(2) ? stack(states, 1) : Value()};
}

}  // namespace

Operators statefulOperators() {
  return {
      {"CausalConvWithState", causalConvWithState, "dwwd"},
      {"LinearAttention", linearAttention, "d"},
  };
}

}  // namespace onnxfit::onnx
