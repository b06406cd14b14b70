// The binary cross-entropy of each logit.
#include "ir/builder.h"
#include "train/losses/labelled.h"

namespace onnxfit {
namespace {

class BinaryCrossEntropy : public LabelledObjective {
  using LabelledObjective::LabelledObjective;

  LossTerms compareWithLabels(Value output, Value labels, Value isReal) const override {
    const Value logits = shapedLike(output, labels);
    return LossTerms::addUp(softplus(logits) - logits * labels, {}, equal(less(0.0, logits), less(0.5, labels)),
                            isReal);
  }
};

}  // namespace

std::unique_ptr<Objective> makeBinaryCrossEntropy(const ObjectiveContext& context) {
  return std::make_unique<BinaryCrossEntropy>(context, LabelledObjective::Reads::Logits);
}

}  // namespace onnxfit
