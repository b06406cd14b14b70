#pragma once

#include "train/losses/labelled.h"

namespace onnxfit {

/// The labels, which the graph checks to be class numbers or kIgnoredLabel.
Value checkedLabels(Value labels, int64_t classes);
/// For classes that are positions, as for the start of an answer: logits in which a masked position is no choice.
Value withoutMaskedPositions(Value logits, Value isReal);

/// Against class numbers or probabilities, with label smoothing and class weights as PyTorch has them.
class CrossEntropy : public LabelledObjective {
 public:
  explicit CrossEntropy(const ObjectiveContext& context);

 protected:
  bool areClasses(const TensorType& output, const TensorType& labels) const override;
  /// The class that each row of logits should predict, given the class numbers in the rows' shape.
  virtual Value targetsOf(Value labels, Value /*isReal*/) const { return labels; }

 private:
  LossTerms compareWithLabels(Value output, Value labels, Value isReal) const override;
};

}  // namespace onnxfit
