// The cross-entropy of a language model: each position predicts the next label.
#include "base/error.h"
#include "ir/builder.h"
#include "train/losses/cross_entropy.h"

namespace onnxfit {
namespace {

class NextToken : public CrossEntropy {
 public:
  explicit NextToken(const ObjectiveContext& context) : CrossEntropy(context) {
    // A tensor without positions fails for its shape.
    if (!facts().tokenAxis || facts().isCausal == Answer::Yes || options_.assume_causal) return;
    if (facts().isCausal == Answer::Unknown) {
      reject(
          "{}: --loss next-token needs a model in which no position sees a later token, and the graph does not show "
          "whether this is one. If it is, add --assume-causal.",
          context.model.path);
    }
    reject(
        "{}: --loss next-token needs a model in which no position sees a later token, but in \"{}\" they do, as in "
        "BERT. It would learn to copy its answers. "
        "Use --loss cross-entropy, with labels for the tokens that you have masked.",
        context.model.path, tensors()[0]);
  }

 private:
  bool areClasses(const TensorType& /*output*/, const TensorType& /*labels*/) const override { return true; }

  // Shifting the labels instead of the logits copies far less.
  Value targetsOf(Value labels, Value isReal) const override {
    const int64_t axis = labels.rank() - 1;
    if (axis < 1 || labels.dim(axis) < 2)
      reject("next-token needs an output [batch, tokens, vocabulary] of 2 tokens or more");
    // A masked position predicts nothing, which `isReal` sees to, and is not predicted either.
    if (isReal && isReal.rank() == 2) labels = select(isReal, labels, kIgnoredLabel);
    const Value none = fullLike(sliceAxis(labels, axis, 0, 1), kIgnoredLabel);
    return concat({sliceAxis(labels, axis, 1, labels.dim(axis) - 1), none}, axis);
  }
};

}  // namespace

std::unique_ptr<Objective> makeNextToken(const ObjectiveContext& context) {
  return std::make_unique<NextToken>(context);
}

}  // namespace onnxfit
