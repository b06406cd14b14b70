#include "ir/builder.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

#include <algorithm>

namespace onnxfit {

Graph mergeGroups(Graph graph, const std::function<int64_t(const Node&)>& countFor) {
  if (std::ranges::none_of(graph.nodes(), isConvolution, &Node::op)) return graph;
  return rewrite(graph, [&](const Node& node) {
    const int64_t count = isConvolution(node.op) ? countFor(node) : 1;
    if (count == 1) return Values();
    const Shape& own = node.op == Op::ConvWeightGrad ? node.types[0].shape : node.operands[1].shape();
    const int64_t groups = node.attributes.integer("groups");
    const Shape merged = replaced(own, 1, count * own[1]);
    // Axes 1 and 3 have the group of a weight's target and of its source.
    const Shape blocks = {groups / count, count, own[0] / groups, count, elementCount(own, 1, std::ssize(own))};
    const Value isOwn = equal(iota(*node.graph, blocks, 1), iota(*node.graph, blocks, 3));
    Attributes attributes = node.attributes;
    attributes.set("groups", groups / count);
    if (node.op == Op::ConvWeightGrad) {
      const Value all = apply(node.op, node.operands, attributes, {{node.types[0].dtype, merged}});
      return Values{reshape(sum(select(isOwn, reshape(all, blocks), 0.0), {3}), own)};
    }
    const Value weights = select(isOwn, reshape(node.operands[1], replaced(blocks, 3, 1)), 0.0);
    return Values{apply(node.op, {node.operands[0], reshape(weights, merged)}, attributes, node.types)};
  });
}

}  // namespace onnxfit
