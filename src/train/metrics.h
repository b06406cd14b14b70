// The scalars that a graph with a loss computes, and what they add up to over batches.
#pragma once

#include "ir/graph.h"
#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// The outputs of such a graph, the sum first.
inline constexpr const char* kLossSumOutput = "loss_sum";
inline constexpr const char* kCountOutput = "count";
inline constexpr const char* kCorrectOutput = "correct";
inline constexpr const char* kPredictionsOutput = "predictions";
inline constexpr const char* kGradientNormOutput = "gradient_norm";
inline constexpr const char* kSkippedOutput = "skipped";

/// The loss is `sum / count`, and the accuracy `correct / predictions`.
struct LossTerms {
  /// Sums tensors that have the examples along their first axis. All but `losses` may be null. `counts` and `isReal`
  /// say which losses and which examples count at all, and `weights` how much each loss adds to the count.
  static LossTerms addUp(Value losses, Value counts, Value isCorrect, Value isReal, Value weights = {});
  std::vector<NamedValue> outputs(bool withAccuracy) const;
  /// The same outputs as vectors, with each example's share. Rejects a loss that `addUp` has not made.
  std::vector<NamedValue> outputsByExample() const;

  Value sum;
  Value count;
  Value correct;      ///< Null if the loss has no accuracy.
  Value predictions;  ///< Null if they are the count, which only class weights change.
  Values summands;    ///< Of the first three.
};

struct Totals {
  /// A run that only accumulates has no outputs.
  void add(const NamedTensors& outputs);
  double loss() const { return count > 0 ? lossSum / count : 0; }
  /// Rejects data in which no label counts.
  Evaluation evaluation(const std::string& path, int64_t examples) const;

  double lossSum = 0;
  double count = 0;
  std::optional<double> correct;
  double predictions = 0;
  std::optional<double> gradientNorm;
  bool isSkipped = false;
};

}  // namespace onnxfit
