#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// What each value of a forward graph is computed from.
class Dependence {
 public:
  explicit Dependence(const Graph& graph) : onState_(graph.nodes().size()), onInput_(graph.nodes().size()) {
    for (const Node* node : graph.nodes()) {
      onState_[node->id] = node->op == Op::State;
      onInput_[node->id] = node->op == Op::Input;
      for (Value operand : node->operands) {
        onState_[node->id] = onState_[node->id] || onState_[operand.node().id];
        onInput_[node->id] = onInput_[node->id] || onInput_[operand.node().id];
      }
    }
  }

  /// A value that needs no weights is data or a mask, which every device can compute for itself.
  bool needsWeights(Value value) const { return onState_[value.node().id]; }
  /// A weight, or what is made of weights alone, such as a dequantised one.
  bool isParameter(Value value) const { return needsWeights(value) && !onInput_[value.node().id]; }
  bool isActivation(Value value) const { return needsWeights(value) && onInput_[value.node().id]; }

 private:
  std::vector<bool> onState_;
  std::vector<bool> onInput_;
};

}  // namespace onnxfit
