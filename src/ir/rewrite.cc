#include "ir/rewrite.h"

#include "base/error.h"
#include "ir/builder.h"

namespace onnxfit {

Values GraphCopier::operator[](const Values& old) const {
  Values values;
  for (Value value : old) values.push_back((*this)[value]);
  return values;
}

void GraphCopier::bind(Value old, Value replacement) {
  if (replacement.type() != old.type()) {
    fail("a rewrite changed {} of \"{}\" from {} to {}", nameOf(old.op()), old.node().origin, toString(old.type()),
         toString(replacement.type()));
  }
  map_[old.id()] = replacement;
}

void GraphCopier::bind(const Node& old, const Values& replacements) {
  for (Value result : old.results()) bind(result, replacements.at(result.index()));
}

const Node& GraphCopier::copy(const Node& old) {
  const Node& node = target_.addLike(old, (*this)[old.operands]);
  bind(old, node.results());
  return node;
}

void GraphCopier::copyRoots() {
  for (const auto& [name, value] : source_.outputs) target_.outputs.push_back({name, (*this)[value]});
  for (const auto& [name, value] : source_.updates) target_.updates.push_back({name, (*this)[value]});
}

namespace {

Graph copyLiveNodes(const Graph& graph, const RewriteRule& rule) {
  Graph result;
  GraphCopier copier(graph, result);
  const std::vector<bool> live = graph.findLiveNodes();
  for (const Node* old : graph.nodes()) {
    if (!live[old->id]) continue;
    const Node& node = copier.copy(*old);
    if (const Values replacements = rule ? rule(node) : Values(); !replacements.empty()) {
      copier.bind(*old, replacements);
    }
  }
  copier.copyRoots();
  return result;
}

}  // namespace

Graph rewrite(const Graph& graph, const RewriteRule& rule) { return withoutDeadNodes(copyLiveNodes(graph, rule)); }

Graph copyOf(const Graph& graph) {
  Graph copy;
  GraphCopier copier(graph, copy);
  for (const Node* node : graph.nodes()) copier.copy(*node);
  copier.copyRoots();
  return copy;
}

Graph withoutDeadNodes(const Graph& graph) { return copyLiveNodes(graph, nullptr); }

Graph withoutDeadNodes(Graph&& graph) {
  graph.dropDeadNodes();
  return std::move(graph);
}

Values inlineGraph(const Graph& body, Graph& target, const Values& arguments) {
  GraphCopier copier(body, target);
  size_t nextArgument = 0;
  for (const Node* node : body.nodes()) {
    if (node->op == Op::Input) {
      copier.bind(node->result(), arguments.at(nextArgument++));
    } else {
      copier.copy(*node);
    }
  }
  return copier[body.roots()];
}

Graph isolate(const Node& node) {
  Graph graph;
  Values inputs;
  for (Value operand : node.operands) inputs.push_back(input(graph, std::to_string(inputs.size()), operand.type()));
  for (Value result : graph.addLike(node, inputs).results()) {
    graph.outputs.push_back({std::to_string(result.index()), result});
  }
  return graph;
}

}  // namespace onnxfit
