#include "train/losses/cross_entropy.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/composites.h"

namespace onnxfit {
namespace {

/// A vector with the weight of each class on the last axis of `logits`.
Value classWeights(const EvalOptions& options, Value logits) {
  const TensorType type{logits.dtype(), {logits.dim(-1)}};
  if (options.class_weights.empty()) return full(logits.graph(), type, 1);
  if (std::ssize(options.class_weights) != type.size()) {
    reject("--class-weights has {} numbers, but the model has {} classes. Give one for each.",
           options.class_weights.size(), type.size());
  }
  return constant(logits.graph(), Tensor::ofReals(type, options.class_weights));
}

/// The weighted mean of the losses that each class would have as the label. The loss for class c is the label's own
/// plus z[label] - z[c], so this needs no second softmax.
Value meanLossOverClasses(const EvalOptions& options, Value logits, Value labels, Value losses) {
  const Value z = flatten(logits, logits.rank() - 1);
  const auto classes = static_cast<double>(z.dim(1));
  const std::vector<double>& weights = options.class_weights;
  const double meanWeight = weights.empty() ? 1 : std::accumulate(weights.begin(), weights.end(), 0.0) / classes;
  const Value isLabel = equal(iota(z.graph(), z.shape(), 1), flatten(labels, labels.rank()));
  const Value shares = classWeights(options, logits) / classes;
  const Value gaps = sum(z * select(isLabel, meanWeight - shares, -shares), {1});
  return meanWeight * losses + reshape(gaps, losses.shape());
}

}  // namespace

Value checkedLabels(Value labels, int64_t classes) {
  return apply(Op::CheckIndex, {labels},
               {{"low", int64_t{0}}, {"high", classes}, {"except", kIgnoredLabel}, {"noun", "label"}});
}

Value withoutMaskedPositions(Value logits, Value isReal) {
  constexpr double kHidden = -1e4;
  return select(isReal, logits, kHidden);
}

CrossEntropy::CrossEntropy(const ObjectiveContext& context) : LabelledObjective(context, Reads::Logits) {
  const std::vector<double>& weights = options_.class_weights;
  if (!weights.empty() && std::ranges::max(weights) == 0) reject("--class-weights must be 0 or more, and not all 0");
}

bool CrossEntropy::areClasses(const TensorType& output, const TensorType& labels) const {
  return !holdsProbabilities(output, labels);
}

LossTerms CrossEntropy::compareWithLabels(Value output, Value labels, Value isReal) const {
  const int64_t axis = findClassAxis(output, labels);
  if (output.dim(axis) < 2) reject("cross-entropy needs at least two classes. For one logit, use --loss bce.");
  const int64_t last = output.rank() - 1;
  Value logits = moveAxis(output, axis, last);
  if (isReal && isReal.rank() == 2 && logits.rank() == 2) {
    logits = withoutMaskedPositions(logits, isReal);
    isReal = less(0.0, squeeze(reduce(Op::ReduceMax, cast(isReal, logits.dtype()), {1}), 1));
  }
  // On the same matrix as the cross-entropy, so that both can take it in chunks.
  const Value predicted = reshape(argMax(flatten(logits, last), 1), sublist(logits.shape(), 0, last));
  if (isFloat(labels.dtype())) {
    const Value wanted = moveAxis(labels, axis, last);
    const Value smoothed =
        (1 - options_.label_smoothing) * wanted + options_.label_smoothing / static_cast<double>(logits.dim(last));
    const Value losses =
        -squeeze(sum(classWeights(options_, logits) * smoothed * logSoftmax(logits, last), {last}), last);
    return LossTerms::addUp(losses, {}, equal(predicted, squeeze(argMax(wanted, last), last)), isReal);
  }

  labels = targetsOf(checkedLabels(reshape(labels, predicted.shape()), logits.dim(last)), isReal);
  const Value plain = crossEntropy(logits, labels);
  const Value weights = options_.class_weights.empty() ? Value() : gather(classWeights(options_, logits), labels, 0);
  Value losses = weights ? weights * plain : plain;
  if (options_.label_smoothing > 0) {
    losses = (1 - options_.label_smoothing) * losses +
             options_.label_smoothing * meanLossOverClasses(options_, logits, labels, plain);
  }
  return LossTerms::addUp(losses, lessEqual(0.0, labels), equal(predicted, labels), isReal, weights);
}

std::unique_ptr<Objective> makeCrossEntropy(const ObjectiveContext& context) {
  return std::make_unique<CrossEntropy>(context);
}

}  // namespace onnxfit
