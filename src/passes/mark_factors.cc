#include <algorithm>

#include "base/measures.h"
#include "ir/attention.h"
#include "ir/builder.h"
#include "ir/rewrite.h"
#include "ir/window.h"
#include "passes/passes.h"

namespace onnxfit {
namespace {

/// With a shorter side, rounding the factors would take longer than it saves.
constexpr int64_t kThinnestRounded = 32;
constexpr int64_t kFewestRoundedKeys = 128;

bool gainsFromRounding(const Node& node, bool isLoopBody) {
  if (isAttention(node.op)) {
    const int64_t keys =
        isPackedAttention(node.op) ? node.operands[countAttentionTensors(node.op) + 1].dim(1) : node.operands[1].dim(2);
    const auto [least, most] = std::minmax({node.operands[1].dim(3), node.operands[2].dim(3)});
    return keys >= kFewestRoundedKeys && least >= kThinnestRounded && most <= kDeepestBlock;
  }
  if (node.op != Op::MatMul && !isConvolution(node.op)) return false;
  // A fixed table, such as a Fourier basis, has results that span more orders of magnitude than 16 bits hold.
  if (std::ranges::any_of(node.operands, [](Value x) { return storageOf(x).op() == Op::Constant; })) return false;
  if (node.op == Op::MatMul) {
    return (isLoopBody || node.operands[0].dim(-2) >= kThinnestRounded) &&
           std::min(node.operands[1].dim(-2), node.operands[1].dim(-1)) >= kThinnestRounded;
  }
  const SlidingWindow sliding(node);
  const int64_t groups = node.attributes.integer("groups");
  return std::min({sliding.outputShape[0] * planeSize(sliding.outputShape), sliding.outputShape[1] / groups,
                   sliding.inputShape[1] / groups * elementCount(sliding.window)}) >= 2 * kThinnestRounded;
}

}  // namespace

Graph markFactors(const Graph& graph, Factors factors, bool isLoopBody) {
  return rewrite(graph, [&](const Node& node) {
    if (node.types[0].dtype != DType::F32 || !gainsFromRounding(node, isLoopBody)) return Values();
    Attributes attributes = node.attributes;
    attributes.set("factors", static_cast<int64_t>(factors));
    return node.graph->add(node.op, node.operands, attributes, node.types).results();
  });
}

}  // namespace onnxfit
