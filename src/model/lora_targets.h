#pragma once

#include "model/linear_layers.h"

namespace onnxfit {

/// The layers that read one weight in one orientation, and so share its two factors.
struct LoraTarget {
  std::string downName() const { return name + ".lora_A"; }  ///< [rank, inputs]
  std::string upName() const { return name + ".lora_B"; }    ///< [outputs, rank]

  std::string name;  ///< The weight's, and a number if those names are taken.
  std::vector<LinearLayer> layers;
};

using LoraTargets = std::vector<LoraTarget>;

/// All that LoRA could change. Their names depend on the model alone.
LoraTargets possibleLoraTargets(const onnx::Model& model, const onnx::Names& outputs);

/// Those that `outputs` need and `--lora-target` matches, or else all but the last layer. A new `head` is never one.
LoraTargets chooseLoraTargets(const onnx::Model& model, const onnx::Names& outputs, const onnx::Names& globs,
                              const onnx::Names& head);

}  // namespace onnxfit
