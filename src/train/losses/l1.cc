// The mean absolute error over all elements.
#include "ir/builder.h"
#include "train/losses/labelled.h"

namespace onnxfit {

std::unique_ptr<Objective> makeMeanAbsolute(const ObjectiveContext& context) {
  return makeElementwise(context, [](Value output, Value labels) { return abs(output - labels); });
}

}  // namespace onnxfit
