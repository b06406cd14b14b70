// The binary cross-entropy of each logit.
#include "ir/builder.h"
#include "train/losses/labelled.h"

namespace onnxfit {

std::unique_ptr<Objective> makeBinaryCrossEntropy(const ObjectiveContext& context) {
  return makeElementwise(context, LabelledObjective::Reads::LogOdds, [](Value output, Value labels) {
    const Value isCorrect = equal(less(0.0, output), less(0.5, labels));
    return ElementLosses{softplus(output) - output * labels, isCorrect};
  });
}

}  // namespace onnxfit
