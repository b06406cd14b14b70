// The mean over all elements of half the squared error, which goes on in a straight line beyond --huber-delta.
#include "ir/builder.h"
#include "train/losses/labelled.h"

namespace onnxfit {

std::unique_ptr<Objective> makeHuber(const ObjectiveContext& context) {
  const auto loss = [delta = context.options.huber_delta](Value output, Value labels) {
    const Value error = abs(output - labels);
    return select(less(error, delta), 0.5 * square(error), delta * (error - 0.5 * delta));
  };
  return makeElementwise(context, loss);
}

}  // namespace onnxfit
