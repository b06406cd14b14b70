#pragma once

#include "train/optimizer.h"

namespace onnxfit {

/// The outputs of a graph that computes a loss. Each but the last adds up over batches.
inline constexpr const char* kLossSumOutput = "loss_sum";
inline constexpr const char* kCountOutput = "count";
inline constexpr const char* kCorrectOutput = "correct";
inline constexpr const char* kGradientNormOutput = "gradient_norm";

/// A step is one Whole batch, or micro-batches that Accumulate and one that Finishes.
enum class StepPhase { Whole, Accumulate, Finish };

struct TrainedWeight {
  std::string name;
  TensorType type;
  bool decays;
  Ints fixedRows;  ///< Of a matrix: the rows that never change.
};

/// Appends the backward pass and the optimizer to a graph that computes a loss. Micro-batches add up the gradients of
/// their loss sums, and the last divides by the total count, so the step equals that of the whole batch.
void appendTrainingStep(Graph& graph, StepPhase phase, const std::vector<TrainedWeight>& weights,
                        const Optimizer& optimizer);

}  // namespace onnxfit
