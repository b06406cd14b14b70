// What the losses have in common that compare one of the model's tensors with an array of labels.
#pragma once

#include "train/losses/distillation.h"
#include "train/objective.h"

namespace onnxfit {

inline constexpr const char* kLabelsInput = "onnxfit::labels";

class LabelledObjective : public Objective {
 public:
  /// What the loss makes of probabilities.
  enum class Reads { Output, Probabilities, Logits, LogOdds };

  LabelledObjective(const ObjectiveContext& context, Reads reads);

  bool hasAccuracy() const override { return reads_ >= Reads::Logits; }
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
  /// The one that class numbers lack, or along which probabilities lie. Rejects labels that leave it open.
  int64_t findClassAxis(Value scores, Value labels) const;

  /// Rejects an output that has other elements than the labels.
  static Value inShapeOf(Value labels, Value output);
  static bool holdsProbabilities(const TensorType& output, const TensorType& labels);

  EvalOptions options_;

 private:
  Reads reads_;
  std::optional<Divergence> divergence_;
  Ints classes_;  // The number that the model gives each class, if that is not its place.
};

/// Gets the output in the labels' shape.
using ElementLoss = std::function<Value(Value output, Value labels)>;
/// An objective with a loss for each element of the output as it is.
std::unique_ptr<Objective> makeElementwise(const ObjectiveContext& context, ElementLoss loss);

}  // namespace onnxfit
