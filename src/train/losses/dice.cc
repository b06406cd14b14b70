// One less the soft Dice coefficient, (2 sum(p t) + 1) / (sum(p) + sum(t) + 1), averaged over examples and classes. The
// sums are over one example's positions, so that micro-batches and replicas change nothing.
#include "base/error.h"
#include "ir/builder.h"
#include "ir/composites.h"
#include "train/losses/cross_entropy.h"

namespace onnxfit {
namespace {

class Dice : public LabelledObjective {
 public:
  explicit Dice(const ObjectiveContext& context) : LabelledObjective(context, Reads::Probabilities) {}

 private:
  bool areClasses(const TensorType& output, const TensorType& labels) const override {
    return labels.size() != output.size();
  }

  /// As [examples, classes, positions].
  static Value byClass(Value x, int64_t axis) {
    return reshape(moveAxis(x, axis, 1), {x.dim(0), x.dim(axis), elementCount(x.shape(), 1, x.rank()) / x.dim(axis)});
  }

  LossTerms compareWithLabels(Value output, Value labels, Value isReal) const override {
    if (output.rank() < 3) reject("--loss dice needs scores for each pixel or position. Check --model-output.");
    const bool hasClasses = !isFloat(labels.dtype());
    if (!hasClasses) inShapeOf(labels, output);
    // Labels without a channel's axis are those of one mask.
    const bool isOneMask = !hasClasses && (labels.rank() < output.rank() || (output.rank() == 3 && !facts().tokenAxis &&
                                                                             !classAxis() && !options_.class_axis));
    if (!hasClasses) labels = reshape(labels, output.shape());
    if (isOneMask) std::tie(output, labels) = std::pair(unsqueeze(output, 1), unsqueeze(labels, 1));
    const int64_t axis = isOneMask || (!hasClasses && output.dim(1) == 1) ? 1 : findClassAxis(output, labels);

    const Value scores = byClass(output, axis);
    const Value shares = facts().meaning == Meaning::LogProbabilities ? exp(scores)
                         : isProbability(facts().meaning)             ? scores
                         : hasClasses                                 ? softmax(scores, 1)
                                                                      : sigmoid(scores);
    labels = hasClasses ? reshape(checkedLabels(labels, scores.dim(1)), replaced(scores.shape(), 1, 1))
                        : byClass(labels, axis);
    Value counts = lessEqual(0.0, labels);
    if (isReal && isReal.rank() == 2) {
      counts = counts & unsqueeze(isReal, 1);
      isReal = less(0.0, flat(sum(cast(isReal, shares.dtype()), {1})));
    }
    const Value wanted =
        hasClasses ? cast(equal(iota(scores.graph(), scores.shape(), 1), labels), shares.dtype()) : labels;
    const auto summed = [&](Value x) { return sum(select(counts, x, 0.0), {2}); };
    const Value dice = (2.0 * summed(shares * wanted) + 1.0) / (summed(shares + wanted) + 1.0);
    return LossTerms::addUp(1.0 - dice, {}, {}, isReal);
  }
};

}  // namespace

std::unique_ptr<Objective> makeDice(const ObjectiveContext& context) { return std::make_unique<Dice>(context); }

}  // namespace onnxfit
