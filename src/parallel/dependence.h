#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// What each value of a forward graph is computed from.
class Dependence {
 public:
  explicit Dependence(const Graph& graph) : sources_(graph.nodes().size()) {
    for (const Node* node : graph.nodes()) {
      uint8_t& own = sources_[node->id];
      own = node->op == Op::State ? kState : node->op == Op::Input ? kInput : 0;
      if (node->op == Op::Random || isCollective(node->op)) own = kChance;
      for (Value operand : node->operands) own |= sources_[operand.node().id];
    }
  }

  /// A value that needs no weights is data or a mask, which every device can compute for itself.
  bool needsWeights(Value value) const { return has(value, kState); }
  bool needsInputs(Value value) const { return has(value, kInput); }
  /// A weight, or what is made of weights alone, such as a dequantised one.
  bool isParameter(Value value) const { return needsWeights(value) && !needsInputs(value); }
  bool isActivation(Value value) const { return needsWeights(value) && needsInputs(value); }
  /// Whether the batch alone determines it, so that it can be worked out before the step.
  bool isKnownAhead(Value value) const { return !has(value, kState | kChance); }

 private:
  /// Chance is random numbers, or other replicas.
  static constexpr uint8_t kState = 1, kInput = 2, kChance = 4;

  bool has(Value value, int sources) const { return (sources_[value.node().id] & sources) != 0; }

  std::vector<uint8_t> sources_;
};

}  // namespace onnxfit
