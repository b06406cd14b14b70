#include "train/losses/output.h"

#include "base/error.h"
#include "ir/builder.h"

namespace onnxfit {

LossTerms OutputLoss::meanOf(Value output, const Batch& batch) {
  beginLoss(output);
  const Value isReal = batch.inputOf(output.graph(), kIsRealInput);
  const int64_t examples = batch.examples;
  if (output.rank() > 0 && output.dim(0) == examples) return LossTerms::addUp(output, {}, {}, isReal);
  if (isReal) reject("the model takes exactly {} examples, so its own loss needs batches of that many", examples);
  // One number for the whole batch stands for each of its examples.
  const Value count = full(output.graph(), {output.dtype(), {}}, static_cast<double>(examples));
  return {total(output) * (count / static_cast<double>(output.size())), count, {}};
}

std::unique_ptr<Objective> makeOutputLoss(const ObjectiveContext& context) {
  if (context.hasNewHead) reject("a loss that the graph computes cannot reach a new --head");
  return std::make_unique<OutputLoss>(context, onnx::Names{chooseOutput(context.model, context.argument)});
}

}  // namespace onnxfit
