// The cross-entropy of a language model: each position predicts the next label.
#include "train/losses/next_token.h"

#include "base/error.h"
#include "ir/builder.h"
#include "train/losses/cross_entropy.h"

namespace onnxfit {
namespace {

class NextToken : public CrossEntropy {
 public:
  explicit NextToken(const ObjectiveContext& context) : CrossEntropy(context) { requireCausal(context, *this); }

 private:
  bool areClasses(const TensorType& /*output*/, const TensorType& /*labels*/) const override { return true; }
  Value targetsOf(Value labels, Value isReal) const override { return nextLabels(labels, isReal); }
};

}  // namespace

void requireCausal(const ObjectiveContext& context, const Objective& objective) {
  const TensorFacts& facts = objective.facts();
  // A tensor without positions fails for its shape.
  if (!facts.tokenAxis || facts.isCausal == Answer::Yes || context.options.assume_causal) return;
  if (facts.isCausal == Answer::Unknown) {
    reject(
        "{}: --loss {} needs a model in which no position sees a later token, and the graph does not show "
        "whether this is one. If it is, add --assume-causal.",
        context.model.path, context.options.loss);
  }
  reject(
      "{}: --loss {} needs a model in which no position sees a later token, but in \"{}\" they do, as in "
      "BERT. It would learn to copy its answers. "
      "Use --loss cross-entropy, with labels for the tokens that you have masked.",
      context.model.path, context.options.loss, objective.tensors()[0]);
}

// Shifting the labels instead of the logits copies far less.
Value nextLabels(Value labels, Value isReal) {
  const int64_t axis = labels.rank() - 1;
  if (axis < 1 || labels.dim(axis) < 2)
    reject("next-token needs an output [batch, tokens, vocabulary] of 2 tokens or more");
  // A masked position predicts nothing, which `isReal` sees to, and is not predicted either.
  if (isReal && isReal.rank() == 2) labels = select(isReal, labels, kIgnoredLabel);
  const Value none = fullLike(sliceAxis(labels, axis, 0, 1), kIgnoredLabel);
  return concat({sliceAxis(labels, axis, 1, labels.dim(axis) - 1), none}, axis);
}

std::unique_ptr<Objective> makeNextToken(const ObjectiveContext& context) {
  return std::make_unique<NextToken>(context);
}

}  // namespace onnxfit
