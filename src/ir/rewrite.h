#pragma once

#include <functional>

#include "ir/graph.h"

namespace onnxfit {

/// Builds a new graph from an old one, remembering which new value stands for each old one.
class GraphCopier {
 public:
  GraphCopier(const Graph& source, Graph& target) : source_(source), target_(target), map_(source.valueCount()) {}

  Value operator[](Value old) const { return map_[old.id()]; }
  Values operator[](const Values& old) const;
  void bind(Value old, Value replacement);
  void bind(const Node& old, const Values& replacements);
  /// Adds the node unchanged, on the stand-ins of its operands.
  const Node& copy(const Node& old);
  /// Gives the target the source's outputs and updates.
  void copyRoots();

 private:
  const Graph& source_;
  Graph& target_;
  Values map_;
};

/// Looks at a node whose operands have been rewritten already. Returns values to use in place of its results,
/// or none to keep it.
using RewriteRule = std::function<Values(const Node&)>;

/// A copy of the graph with `rule` applied to each node in turn, and without the nodes that nothing needs.
Graph rewrite(const Graph& graph, const RewriteRule& rule);

Graph copyOf(const Graph& graph);
Graph withoutDeadNodes(const Graph& graph);
Graph withoutDeadNodes(Graph&& graph);

/// Adds the nodes of `body` to `target`, with `arguments` for its Inputs in order. Returns its outputs.
Values inlineGraph(const Graph& body, Graph& target, const Values& arguments);

/// A graph of this node alone, with an Input for each operand and an output for each result.
Graph isolate(const Node& node);

}  // namespace onnxfit
