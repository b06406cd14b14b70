// Low-rank adaptation: a layer x W becomes x W + (alpha / rank) x A' B', of which only A and B train.
#pragma once

#include "model/lora_targets.h"

namespace onnxfit {

class Lora {
 public:
  Lora(LoraTargets targets, int64_t rank, double alpha)
      : targets_(std::move(targets)), rank_(rank), scale_(alpha / static_cast<double>(rank)) {}

  const LoraTargets& targets() const { return targets_; }

  /// A is uniform within 1/sqrt(inputs) and B is zero, as PEFT starts them.
  NamedTensors initialFactors(uint64_t seed) const;

  /// Adds the factors, and the ONNX nodes that apply them. The layers' outputs keep their names.
  void attach(onnx::Model& model, const NamedTensors& factors) const;

  /// Takes those out again, and adds the factors' products to the weights. A weight that anything else reads, as a tied
  /// one, stays, and its layers get one of their own. Quantised layers keep their nodes.
  void merge(onnx::Model& model, const std::function<void(const std::string&)>& notice) const;

 private:
  LoraTargets targets_;
  int64_t rank_;
  double scale_;
};

}  // namespace onnxfit
