#pragma once

#include <optional>

#include "ir/graph.h"
#include "onnxfit/options.h"

namespace onnxfit {

/// How one vector is made of a text's tokens.
enum class Pooling { Mean, First };

/// From the value of `--pool`.
Pooling parsePooling(const std::string& text);

struct LossSpec {
  enum class Kind {
    CrossEntropy,
    NextToken,
    MeanSquared,
    MeanAbsolute,
    BinaryCrossEntropy,
    Contrastive,
    Output,
    Graph
  };

  /// From `--loss` and the options that go with it, which it checks.
  static LossSpec parse(const EvalOptions& options);

  bool wantsLogits() const { return countsClasses() || kind == Kind::BinaryCrossEntropy; }
  bool countsClasses() const { return kind == Kind::CrossEntropy || kind == Kind::NextToken; }
  /// Whether a graph of the user's computes it, and so may couple the examples of a batch.
  bool isUsersOwn() const { return kind == Kind::Output || kind == Kind::Graph; }
  bool takesLabels() const { return !isUsersOwn() && kind != Kind::Contrastive; }
  bool hasAccuracy() const { return wantsLogits() || kind == Kind::Contrastive; }
  /// The dtype in which labels of this type are fed.
  DType labelDType(const TensorType& output, const TensorType& labels) const;

  Kind kind;
  std::string output;  ///< For Kind::Output.
  std::string file;    ///< For Kind::Graph.
  std::optional<int64_t> classAxis;
  double smoothing = 0;
  std::vector<double> classWeights;
  Pooling pooling = Pooling::Mean;
  double temperature = 1;
};

/// A label that the cross-entropy losses skip.
inline constexpr int64_t kIgnoredLabel = -100;

/// Scalars that add up over batches. The loss is `sum / count`, and the accuracy `correct / predictions`.
struct Objective {
  Value sum;
  Value count;
  Value correct;      ///< Null if the loss has no accuracy.
  Value predictions;  ///< Null if they are the count, which only class weights change.
};

/// Any loss but the contrastive one. `labels` is null for the user's own. `isReal`, if not null, has a bool for each
/// example: false for those that only fill a batch of fixed size.
Objective buildLoss(const LossSpec& spec, Value output, Value labels, Value isReal, int64_t examples);

}  // namespace onnxfit
