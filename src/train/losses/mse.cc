// The mean squared error over all elements.
#include "ir/builder.h"
#include "train/losses/labelled.h"

namespace onnxfit {
namespace {

class MeanSquared : public LabelledObjective {
  using LabelledObjective::LabelledObjective;

  LossTerms compareWithLabels(Value output, Value labels, Value isReal) const override {
    return LossTerms::addUp(square(shapedLike(output, labels) - labels), {}, {}, isReal);
  }
};

}  // namespace

std::unique_ptr<Objective> makeMeanSquared(const ObjectiveContext& context) {
  return std::make_unique<MeanSquared>(context, LabelledObjective::Reads::Output);
}

}  // namespace onnxfit
