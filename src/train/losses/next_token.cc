// The cross-entropy of a language model: each position predicts the next label.
#include "base/error.h"
#include "ir/builder.h"
#include "train/losses/cross_entropy.h"

namespace onnxfit {
namespace {

class NextToken : public CrossEntropy {
  using CrossEntropy::CrossEntropy;

  bool areClasses(const TensorType& /*output*/, const TensorType& /*labels*/) const override { return true; }

  // Shifting the labels instead of the logits copies far less.
  Value targetsOf(Value labels) const override {
    const int64_t axis = labels.rank() - 1;
    if (axis < 1 || labels.dim(axis) < 2)
      reject("next-token needs an output [batch, tokens, vocabulary] of 2 tokens or more");
    const Value none = fullLike(sliceAxis(labels, axis, 0, 1), kIgnoredLabel);
    return concat({sliceAxis(labels, axis, 1, labels.dim(axis) - 1), none}, axis);
  }
};

}  // namespace

std::unique_ptr<Objective> makeNextToken(const ObjectiveContext& context) {
  return std::make_unique<NextToken>(context);
}

}  // namespace onnxfit
