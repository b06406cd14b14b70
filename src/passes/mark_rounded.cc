#include "passes/passes.h"

#include "ir/rewrite.h"

namespace onnxfit {

Graph markRounded(const Graph& graph, const NodeTest& wantsRounded) {
  return rewrite(graph, [&](const Node& node) {
    const bool multiplies = isConvolution(node.op) || node.op == Op::Attention || node.op == Op::AttentionGrad;
    if (!multiplies || node.types[0].dtype != DType::F32 || !wantsRounded(node)) return Values();
    Attributes attributes = node.attributes;
    attributes.set("rounded", int64_t{1});
    return node.graph->add(node.op, node.operands, attributes, node.types).results();
  });
}

}  // namespace onnxfit
