// What the losses have in common that compare one of the model's tensors with an array of labels.
#pragma once

#include "train/objective.h"

namespace onnxfit {

inline constexpr const char* kLabelsInput = "onnxfit::labels";

class LabelledObjective : public Objective {
 public:
  /// What the loss makes of probabilities.
  enum class Reads { Output, Logits, LogOdds };

  LabelledObjective(const ObjectiveContext& context, Reads reads);

  bool hasAccuracy() const override { return reads_ != Reads::Output; }
  void addTargets(NamedTensors& arrays, const ArrayFile& file, const TensorType& output) const override;
  ExampleAxes targetAxes(const NamedTensors& arrays) const override;
  std::string nameInFile(const std::string& array, const ArrayFile& file) const override;
  LossTerms loss(const Values& values, const Batch& batch, const onnx::ImportSettings& settings) const final;

 protected:
  /// Whether labels of this type are class numbers. Otherwise they are floats like the output.
  virtual bool areClasses(const TensorType& /*output*/, const TensorType& /*labels*/) const { return false; }
  /// `isReal`, if not null, is false for the examples that only fill a batch of fixed size. It may have a second axis,
  /// and is then also false for the positions that are masked.
  virtual LossTerms compareWithLabels(Value output, Value labels, Value isReal) const = 0;
  /// The tensor's class axis, once its examples are in front.
  std::optional<int64_t> classAxis() const;

  static Shape withoutOnes(Shape shape);

  EvalOptions options_;

 private:
  Reads reads_;
  Ints classes_;  // The number that the model gives each class, if that is not its place.
};

struct ElementLosses {
  Value losses;
  Value isCorrect;  ///< Null if the loss has no accuracy.
};
/// Gets the output in the labels' shape.
using ElementLoss = ElementLosses (*)(Value output, Value labels);
/// An objective with a loss for each element.
std::unique_ptr<Objective> makeElementwise(const ObjectiveContext& context, LabelledObjective::Reads reads,
                                           ElementLoss loss);

}  // namespace onnxfit
