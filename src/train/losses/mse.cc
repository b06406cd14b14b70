// The mean squared error over all elements.
#include "ir/builder.h"
#include "train/losses/labelled.h"

namespace onnxfit {

std::unique_ptr<Objective> makeMeanSquared(const ObjectiveContext& context) {
  return makeElementwise(context, [](Value output, Value labels) { return square(output - labels); });
}

}  // namespace onnxfit
