// The binary cross-entropy of each logit.
#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "train/losses/labelled.h"

namespace onnxfit {
namespace {

class BinaryCrossEntropy : public LabelledObjective {
 public:
  explicit BinaryCrossEntropy(const ObjectiveContext& context) : LabelledObjective(context, Reads::LogOdds) {}

 private:
  LossTerms compareWithLabels(Value output, Value labels, Value isReal) const override {
    const Value logits = inShapeOf(labels, output);
    const Value isCorrect = equal(less(0.0, logits), less(0.5, labels));
    const Value losses = options_.class_weights.empty()
                             ? softplus(logits) - logits * labels
                             : reshape(weighted(output, reshape(labels, output.shape())), labels.shape());
    return LossTerms::addUp(losses, lessEqual(0.0, labels), isCorrect, isReal);
  }

  /// The weights are PyTorch's `pos_weight`, or for one output those of its two classes.
  Value weighted(Value logits, Value labels) const {
    const std::vector<double>& weights = options_.class_weights;
    const int64_t given = options_.class_axis.value_or(classAxis().value_or(-1));
    const int64_t axis = std::clamp<int64_t>(given < 0 ? given + logits.rank() : given, 0, logits.rank() - 1);
    const int64_t outputs = axis == 0 ? 1 : logits.dim(axis);
    const Value ofZeros = (1.0 - labels) * softplus(logits);
    const Value ofOnes = labels * softplus(-logits);
    if (outputs == 1 && weights.size() == 2) return weights[0] * ofZeros + weights[1] * ofOnes;
    if (std::ssize(weights) != outputs) {
      reject("--class-weights has {} numbers, but the model has {} outputs. Give one for each.", weights.size(),
             outputs);
    }
    const TensorType type{logits.dtype(), replaced(Shape(logits.rank(), 1), axis, outputs)};
    return ofZeros + constant(logits.graph(), Tensor::ofReals(type, weights)) * ofOnes;
  }
};

}  // namespace

std::unique_ptr<Objective> makeBinaryCrossEntropy(const ObjectiveContext& context) {
  return std::make_unique<BinaryCrossEntropy>(context);
}

}  // namespace onnxfit
