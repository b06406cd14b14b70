#include "passes/passes.h"

#include <map>

#include "ir/builder.h"

namespace onnxfit {
namespace {

/// The States that reach the loss through floating-point values.
std::map<std::string, TensorType> weightsBehind(Value loss) {
  std::map<std::string, TensorType> weights;
  std::vector<bool> isReached(loss.node().id + 1);
  isReached.back() = true;
  for (int id = loss.node().id; id >= 0; --id) {
    if (!isReached[id]) continue;
    const Node& node = *loss.graph().nodes()[id];
    if (node.op == Op::State) weights[node.attributes.text("name")] = node.types[0];
    for (Value operand : node.operands) {
      if (isFloat(operand.dtype())) isReached[operand.node().id] = true;
    }
  }
  return weights;
}

}  // namespace

Graph keepWeights(const Graph& original, Graph simplified) {
  if (simplified.outputs.empty()) return simplified;
  Value& loss = simplified.outputs[0].value;
  if (loss.rank() > 0 || !isFloat(loss.dtype())) return simplified;
  const std::map<std::string, TensorType> kept = weightsBehind(loss);
  simplified.setOrigin("the loss");
  Value carrier = loss;
  for (const auto& [name, type] : weightsBehind(original.outputs[0].value)) {
    if (!kept.contains(name)) carrier = carrier + cast(total(0.0 * state(simplified, name, type)), loss.dtype());
  }
  if (carrier != loss) loss = straightThrough(loss, carrier);
  return simplified;
}

}  // namespace onnxfit
