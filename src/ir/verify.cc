#include "ir/verify.h"

#include <map>
#include <set>

#include "base/error.h"
#include "ir/shape_rules.h"

namespace onnxfit {
namespace {

void verifyNode(const Graph& graph, const Node& node) {
  for (Value operand : node.operands) {
    if (&operand.graph() != &graph || operand.node().id >= node.id) {
      fail("{} reads a value that does not come before it", nameOf(node.op));
    }
  }
  if (inferTypes(node.op, node.operands, node.attributes, node.types) != node.types) {
    fail("{} has other types than its shape rule gives", nameOf(node.op));
  }
  if (node.op == Op::Fused || node.op == Op::Scan) verify(node.attributes.graph("body"));
}

void verifyRoots(const Graph& graph, const std::vector<NamedValue>& roots) {
  std::set<std::string> names;
  for (const auto& [name, value] : roots) {
    if (!value || &value.graph() != &graph) fail("\"{}\" is not a value of this graph", name);
    if (!names.insert(name).second) fail("\"{}\" is given a value twice", name);
  }
}

}  // namespace

void verify(const Graph& graph) {
  std::map<std::pair<Op, std::string>, TensorType> leaves;
  for (const Node* node : graph.nodes()) {
    verifyNode(graph, *node);
    if (node->op != Op::Input && node->op != Op::State) continue;
    const std::string& name = node->attributes.text("name");
    if (!leaves.insert({{node->op, name}, node->types[0]}).second) fail("\"{}\" is declared with two types", name);
  }
  verifyRoots(graph, graph.outputs);
  verifyRoots(graph, graph.updates);
  for (const auto& [name, value] : graph.updates) {
    const auto state = leaves.find({Op::State, name});
    if (state != leaves.end() && state->second != value.type()) {
      fail("state \"{}\" is {}, but its update is {}", name, toString(state->second), toString(value.type()));
    }
  }
}

}  // namespace onnxfit
