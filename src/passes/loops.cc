#include <algorithm>
#include <utility>

#include "ir/loop.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace onnxfit {

Graph unrollLoops(Graph graph, int64_t mostTurns) {
  const auto isShort = [&](const Node* node) { return node->op == Op::Scan && Scan(*node).turns <= mostTurns; };
  // Each round uncovers the loops within.
  while (std::ranges::any_of(graph.nodes(), isShort))
    graph = rewrite(graph,
                    [&](const Node& node) { return isShort(&node) ? decomposeScan(node, node.operands) : Values(); });
  return graph;
}

Graph pruneLoops(Graph graph) {
  if (std::ranges::count(graph.nodes(), Op::Scan, &Node::op) == 0) return graph;
  const std::vector<std::vector<const Node*>> users = findUsers(graph);
  Graph pruned;
  GraphCopier copier(graph, pruned);
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::Scan) {
      copier.copy(*node);
      continue;
    }
    const Scan scan(*node);
    Graph body = copyOf(scan.body);
    const std::vector<NamedValue> outputs = std::exchange(body.outputs, {});
    Values kept;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (i >= scan.carried && users[node->result(i).id()].empty()) continue;
      kept.push_back(node->result(i));
      body.outputs.push_back(outputs[i]);
    }
    Attributes attributes = node->attributes;
    attributes.set("body", std::make_shared<const Graph>(withoutDeadNodes(std::move(body))));
    pruned.setOrigin(node->origin);
    const Node& fewer = pruned.add(Op::Scan, copier[node->operands], attributes);
    for (size_t i = 0; i < kept.size(); ++i) copier.bind(kept[i], fewer.result(i));
  }
  copier.copyRoots();
  return pruned;
}

}  // namespace onnxfit
