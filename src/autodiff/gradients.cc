#include "autodiff/gradients.h"

#include <algorithm>

#include "autodiff/loop.h"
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
  return gradients({loss}, {fullLike(loss, 1)}, wrt);
}

Values gradients(const Values& outputs, const Values& dOutputs, const Values& wrt) {
  Graph& graph = outputs.at(0).graph();
  const std::vector<bool> varying = findVarying(graph, wrt);
  Values gradientOf(graph.valueCount());
  const auto add = [&](Value x, Value share) {
    Value& sum = gradientOf[x.id()];
    if (share) sum = sum ? sum + share : share;
  };
  for (size_t i = 0; i < outputs.size(); ++i) add(outputs[i], dOutputs[i]);
  for (int id = std::ranges::max(outputs, {}, &Value::id).node().id; id >= 0; --id) {
    const Node& node = *graph.nodes()[id];
    const Values dResults(gradientOf.begin() + node.firstValueId,
                          gradientOf.begin() + node.firstValueId + std::ssize(node.types));
    if (dResults == Values(dResults.size())) continue;
    graph.setOrigin(node.origin);
    std::vector<bool> wanted;
    for (const Value operand : node.operands) wanted.push_back(varying[operand.id()]);
    const bool isLoop = node.op == Op::Scan && std::ranges::count(wanted, true) > 0;
    const Values ofLoop = isLoop ? scanGradients(node, dResults, wanted) : Values();
    for (size_t position = 0; position < node.operands.size(); ++position) {
      if (!wanted[position]) continue;
      const Value share = isLoop ? ofLoop[position] : operandGradient(node, position, dResults);
      if (share && share.type() != node.operands[position].type())
        fail("the gradient rule of {} gave the wrong type", nameOf(node.op));
      add(node.operands[position], share);
    }
  }
  Values result;
  for (Value value : wrt) result.push_back(gradientOf[value.id()]);
  return result;
}

}  // namespace onnxfit
