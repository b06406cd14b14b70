// The mean absolute error over all elements.
#include "ir/builder.h"
#include "train/losses/labelled.h"

namespace onnxfit {
namespace {

class MeanAbsolute : public LabelledObjective {
  using LabelledObjective::LabelledObjective;

  LossTerms compareWithLabels(Value output, Value labels, Value isReal) const override {
    return LossTerms::addUp(abs(shapedLike(output, labels) - labels), {}, {}, isReal);
  }
};

}  // namespace

std::unique_ptr<Objective> makeMeanAbsolute(const ObjectiveContext& context) {
  return std::make_unique<MeanAbsolute>(context, LabelledObjective::Reads::Output);
}

}  // namespace onnxfit
