#pragma once

#include "model/linear_layers.h"
#include "onnxfit/options.h"

namespace onnxfit {

/// The layers that read one weight in one orientation, and so share two factors: for all of it, or for one part.
struct LoraTarget {
  std::string downName() const { return name + ".lora_A"; }  ///< [rank, inputs]
  std::string upName() const { return name + ".lora_B"; }    ///< [outputs, rank]
  int64_t outputWidth() const { return part ? part->size() : layers[0].outputWidth; }

  /// The weight's, a number if that is taken, and what sets the target apart: "qkv.weight.q", "dense.weight.pruned".
  std::string name;
  std::vector<LinearLayer> layers;
  std::optional<QkvPart> part;
  bool keepsZeros = false;  ///< The change is masked where the weight is zero.
};

using LoraTargets = std::vector<LoraTarget>;

/// All that an adapter could have, those of one weight together. Their names depend on the model alone.
LoraTargets possibleLoraTargets(const onnx::Model& model, const onnx::Names& outputs);

/// Those that `outputs` need and `--lora-target` matches, or else all but the last layer and fixed matrices.
/// A new `head` is never one.
LoraTargets chooseLoraTargets(const onnx::Model& model, const onnx::Names& outputs, const TrainOptions& options,
                              const onnx::Names& head);

}  // namespace onnxfit
