#include "autodiff/gradients.h"

#include <algorithm>

#include "autodiff/rules.h"
#include "base/error.h"
#include "ir/builder.h"

namespace onnxfit {
namespace {

/// For each value's id, whether it is a float that depends on one of `wrt`.
std::vector<bool> findVarying(const Graph& graph, const Values& wrt) {
  std::vector<bool> varying(graph.valueCount());
  for (Value value : wrt) varying[value.id()] = true;
  for (const Node* node : graph.nodes()) {
    if (std::ranges::none_of(node->operands, [&](Value operand) { return varying[operand.id()]; })) continue;
    for (Value result : node->results()) varying[result.id()] = isFloat(result.dtype());
  }
  return varying;
}

}  // namespace

Values gradients(Value loss, const Values& wrt) {
  if (loss.rank() != 0 || !isFloat(loss.dtype())) fail("cannot differentiate {}", toString(loss.type()));
  Graph& graph = loss.graph();
  const std::vector<bool> varying = findVarying(graph, wrt);
  Values gradientOf(graph.valueCount());
  gradientOf[loss.id()] = fullLike(loss, 1);

  for (int id = loss.node().id; id >= 0; --id) {
    const Node& node = *graph.nodes()[id];
    const Values dResults(gradientOf.begin() + node.firstValueId,
                          gradientOf.begin() + node.firstValueId + std::ssize(node.types));
    if (dResults == Values(dResults.size())) continue;
    graph.setOrigin(node.origin);
    for (size_t position = 0; position < node.operands.size(); ++position) {
      const Value operand = node.operands[position];
      const Value share = varying[operand.id()] ? operandGradient(node, position, dResults) : Value();
      if (!share) continue;
      if (share.type() != operand.type()) fail("the gradient rule of {} gave the wrong type", nameOf(node.op));
      Value& sum = gradientOf[operand.id()];
      sum = sum ? sum + share : share;
    }
  }

  Values result;
  for (Value value : wrt) result.push_back(gradientOf[value.id()]);
  return result;
}

}  // namespace onnxfit
