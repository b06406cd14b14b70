#pragma once

#include <optional>

#include "ir/graph.h"

namespace onnxfit {

struct LossSpec {
  enum class Kind { CrossEntropy, NextToken, MeanSquared, MeanAbsolute, BinaryCrossEntropy, Output };

  /// From the value of `--loss`.
  static LossSpec parse(const std::string& text);

  bool wantsLogits() const { return countsClasses() || kind == Kind::BinaryCrossEntropy; }
  bool countsClasses() const { return kind == Kind::CrossEntropy || kind == Kind::NextToken; }
  /// The dtype in which labels of this type are fed.
  DType labelDType(const TensorType& output, const TensorType& labels) const;

  Kind kind;
  std::string output;  ///< For Kind::Output.
  std::optional<int64_t> classAxis;
};

/// A label that the cross-entropy losses skip.
inline constexpr int64_t kIgnoredLabel = -100;

/// Scalars that add up over batches. The loss is `sum / count`, and the accuracy `correct / count`.
struct Objective {
  Value sum;
  Value count;
  Value correct;  ///< Null if the loss has no accuracy.
};

/// `labels` is null for Kind::Output. `isReal`, if not null, has a bool for each example: false for those that only
/// fill a batch of fixed size.
Objective buildLoss(const LossSpec& spec, Value output, Value labels, Value isReal, int64_t examples);

}  // namespace onnxfit
