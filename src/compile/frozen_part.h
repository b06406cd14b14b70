// What depends only on an example and on frozen weights is the same in every epoch, so a run computes it once.
#pragma once

#include "model/import.h"

namespace onnxfit {

struct StepPlan;

/// An array with a row for each example: the frozen part's results, side by side. A batch that has it is spared that
/// part.
inline constexpr const char* kFrozenInput = "onnxfit::frozen";

struct FrozenPart {
  onnx::Names tensors;          ///< Those that the rest of the model reads. Empty if keeping them would not pay.
  TensorType row;               ///< Of them all, for one example.
  double share = 0;             ///< Of the forward pass's operations.
  bool takesAllInputs = false;  ///< The rest reads none of the model's.
  std::string obstacle;         ///< Why a frozen part that is worth it cannot be kept.
};

/// `loss` is that of a training step's first micro-batch.
FrozenPart findFrozenPart(const StepPlan& plan, const Imported& loss, int64_t examples);

/// A copy of the graph that takes the part's tensors from the batch.
Graph withFrozenInput(const Imported& imported, const FrozenPart& part, const Batch& batch);

}  // namespace onnxfit
