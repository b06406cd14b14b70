#include "ir/builder.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

#include <algorithm>
#include <array>

namespace onnxfit {

Graph fuseAccumulation(const Graph& graph) {
  const std::vector<std::vector<const Node*>> users = findUsers(graph);
  Graph result;
  GraphCopier copier(graph, result);
  for (const Node* node : graph.nodes()) {
    const auto isOwnProduct = [&](Value x) { return x.op() == Op::MatMul && users[x.id()].size() == 1; };
    const auto product = std::ranges::find_if(node->operands, isOwnProduct);
    const Value base = node->op == Op::Add ? node->operands[product == node->operands.begin() ? 1 : 0] : Value();
    if (!base || product == node->operands.end() || base == *product || base.op() == Op::Broadcast ||
        base.dtype() != DType::F32) {
      copier.copy(*node);
      continue;
    }
    const Values operands = {copier[product->operand(0)], copier[product->operand(1)], copier[base]};
    auto body = std::make_shared<Graph>(isolate(product->node()));
    body->outputs[0].value = body->outputs[0].value + input(*body, "2", base.type());
    result.setOrigin(product->node().origin);
    copier.bind(node->result(),
                result.add(Op::Fused, operands, {{"body", std::shared_ptr<const Graph>(body)}}).result());
  }
  copier.copyRoots();
  return withoutDeadNodes(std::move(result));
}

bool isAccumulation(const Node& node) {
  if (node.op != Op::Fused) return false;
  constexpr std::array kOps = {Op::Input, Op::Input, Op::MatMul, Op::Input, Op::Add};
  const Graph& body = node.attributes.graph("body");
  return body.outputs.size() == 1 && std::ranges::equal(body.nodes(), kOps, {}, &Node::op);
}

}  // namespace onnxfit
