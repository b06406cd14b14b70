#include "train/loss.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/composites.h"

namespace onnxfit {
namespace {

using Kind = LossSpec::Kind;

Shape withoutOnes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

bool holdsProbabilities(const TensorType& output, const TensorType& labels) {
  return labels.shape == output.shape && labels.rank() > 1 && labels.size() > labels.shape[0];
}

/// Sums terms that have the examples along their first axis. All but `losses` may be null. `weights` says how much each
/// term adds to the count.
Objective addUp(Value losses, Value counts, Value isCorrect, Value isReal, Value weights = {}) {
  if (!counts) counts = full(losses.graph(), {DType::Bool, losses.shape()}, 1);
  if (isReal) counts = counts & reshape(isReal, joined(isReal.shape(), Shape(losses.rank() - 1, 1)));
  const auto tally = [&](Value flags) { return total(cast(flags, losses.dtype())); };
  Objective objective{total(select(counts, losses, 0.0)), tally(counts),
                      isCorrect ? tally(isCorrect & counts) : Value()};
  if (weights) objective.predictions = std::exchange(objective.count, total(select(counts, weights, 0.0)));
  return objective;
}

int64_t findClassAxis(const LossSpec& spec, Value logits, Value labels) {
  const auto fits = [&](int64_t axis) {
    return axis >= 0 && axis < logits.rank() && logits.rank() > 1 &&
           (holdsProbabilities(logits.type(), labels.type()) ||
            withoutOnes(replaced(logits.shape(), axis, 1)) == withoutOnes(labels.shape()));
  };
  Ints candidates = {logits.rank() - 1, 1};
  if (spec.classAxis) candidates = {*spec.classAxis < 0 ? *spec.classAxis + logits.rank() : *spec.classAxis};
  const auto found = std::ranges::find_if(candidates, fits);
  if (found == candidates.end()) {
    reject(
        "in a batch of {}, labels of shape {} do not fit the model's output {} without its class axis. Check "
        "--model-output and --class-axis, or add --head classifier:N.",
        labels.dim(0), toString(labels.shape()), toString(logits.shape()));
  }
  if (logits.dim(*found) < 2) reject("cross-entropy needs at least two classes. For one logit, use --loss bce.");
  return *found;
}

/// A vector with the weight of each class on the last axis of `logits`.
Value classWeights(const LossSpec& spec, Value logits) {
  const TensorType type{logits.dtype(), {logits.dim(-1)}};
  if (spec.classWeights.empty()) return full(logits.graph(), type, 1);
  if (std::ssize(spec.classWeights) != type.size()) {
    reject("--class-weights has {} numbers, but the model has {} classes. Give one for each.", spec.classWeights.size(),
           type.size());
  }
  return constant(logits.graph(), Tensor::ofReals(type, spec.classWeights));
}

/// The weighted mean of the losses that each class would have as the label. The loss for class c is the label's own
/// plus z[label] - z[c], so this needs no second softmax.
Value meanLossOverClasses(const LossSpec& spec, Value logits, Value labels, Value losses) {
  const Value z = flatten(logits, logits.rank() - 1);
  const auto classes = static_cast<double>(z.dim(1));
  const std::vector<double>& weights = spec.classWeights;
  const double meanWeight = weights.empty() ? 1 : std::accumulate(weights.begin(), weights.end(), 0.0) / classes;
  const Value isLabel = equal(iota(z.graph(), z.shape(), 1), flatten(labels, labels.rank()));
  const Value shares = classWeights(spec, logits) / classes;
  const Value gaps = sum(z * select(isLabel, meanWeight - shares, -shares), {1});
  return meanWeight * losses + reshape(gaps, losses.shape());
}

Objective crossEntropyLoss(const LossSpec& spec, Value output, Value labels, Value isReal) {
  const int64_t axis = findClassAxis(spec, output, labels);
  const int64_t last = output.rank() - 1;
  const Value logits = moveAxis(output, axis, last);
  // On the same matrix as the cross-entropy, so that both can take it in chunks.
  const Value predicted = reshape(argMax(flatten(logits, last), 1), sublist(logits.shape(), 0, last));
  if (isFloat(labels.dtype())) {
    const Value wanted = moveAxis(labels, axis, last);
    const Value smoothed = (1 - spec.smoothing) * wanted + spec.smoothing / static_cast<double>(logits.dim(last));
    const Value losses = -squeeze(sum(classWeights(spec, logits) * smoothed * logSoftmax(logits, last), {last}), last);
    return addUp(losses, {}, equal(predicted, squeeze(argMax(wanted, last), last)), isReal);
  }

  labels = apply(Op::CheckIndex, {reshape(labels, predicted.shape())},
                 {{"low", int64_t{0}}, {"high", logits.dim(last)}, {"except", kIgnoredLabel}, {"noun", "label"}});
  if (spec.kind == Kind::NextToken) {
    if (last < 2 || labels.dim(-1) < 2)
      reject("next-token needs an output [batch, tokens, vocabulary] of 2 tokens or more");
    // Shifting the labels instead of the logits copies far less.
    const Value none = fullLike(sliceAxis(labels, last - 1, 0, 1), kIgnoredLabel);
    labels = concat({sliceAxis(labels, last - 1, 1, labels.dim(-1) - 1), none}, last - 1);
  }
  const Value plain = crossEntropy(logits, labels);
  const Value weights = spec.classWeights.empty() ? Value() : gather(classWeights(spec, logits), labels, 0);
  Value losses = weights ? weights * plain : plain;
  if (spec.smoothing > 0) {
    losses = (1 - spec.smoothing) * losses + spec.smoothing * meanLossOverClasses(spec, logits, labels, plain);
  }
  return addUp(losses, lessEqual(0.0, labels), equal(predicted, labels), isReal, weights);
}

Objective elementwiseLoss(Kind kind, Value output, Value labels, Value isReal) {
  if (withoutOnes(labels.shape()) != withoutOnes(output.shape())) {
    reject(
        "in a batch of {}, labels of shape {} do not fit the model's output {}. Check --model-output, or add a --head.",
        labels.dim(0), toString(labels.shape()), toString(output.shape()));
  }
  output = reshape(output, labels.shape());
  if (kind == Kind::MeanSquared) return addUp(square(output - labels), {}, {}, isReal);
  if (kind == Kind::MeanAbsolute) return addUp(abs(output - labels), {}, {}, isReal);
  return addUp(softplus(output) - output * labels, {}, equal(less(0.0, output), less(0.5, labels)), isReal);
}

LossSpec lossNamed(const std::string& text) {
  const auto after = [&](std::string_view prefix) {
    return text.starts_with(prefix) ? text.substr(prefix.size()) : "";
  };
  if (text == "cross-entropy") return {Kind::CrossEntropy};
  if (text == "next-token") return {Kind::NextToken};
  if (text == "mse") return {Kind::MeanSquared};
  if (text == "l1") return {Kind::MeanAbsolute};
  if (text == "bce") return {Kind::BinaryCrossEntropy};
  if (text == "contrastive") return {Kind::Contrastive};
  if (!after("output:").empty()) return {.kind = Kind::Output, .output = after("output:")};
  if (!after("graph:").empty()) return {.kind = Kind::Graph, .file = after("graph:")};
  reject("{}: choose cross-entropy, next-token, mse, l1, bce, contrastive, output:NAME or graph:FILE.",
         text.empty() ? "--loss is missing" : fmt::format("--loss \"{}\" is unknown", text));
}

void checkSettings(const LossSpec& spec) {
  const std::vector<double>& weights = spec.classWeights;
  if (!(spec.smoothing >= 0 && spec.smoothing <= 1)) reject("--label-smoothing must be from 0 to 1");
  if (!std::ranges::all_of(weights, [](double weight) { return weight >= 0 && std::isfinite(weight); }) ||
      (!weights.empty() && std::ranges::max(weights) == 0)) {
    reject("--class-weights must all be 0 or more, and not all 0");
  }
  if (!spec.countsClasses() && (spec.smoothing > 0 || !weights.empty())) {
    reject("{} must be used with --loss cross-entropy or next-token",
           weights.empty() ? "--label-smoothing" : "--class-weights");
  }
  if (!(spec.temperature > 0 && std::isfinite(spec.temperature))) reject("--temperature must be above 0");
  if (spec.kind != Kind::Contrastive && spec.temperature != EvalOptions().temperature) {
    reject("--temperature must be used with --loss contrastive");
  }
}

}  // namespace

Pooling parsePooling(const std::string& text) {
  if (text != "mean" && text != "first") reject("--pool must be mean or first, not \"{}\"", text);
  return text == "mean" ? Pooling::Mean : Pooling::First;
}

LossSpec LossSpec::parse(const EvalOptions& options) {
  LossSpec spec = lossNamed(options.loss);
  spec.classAxis = options.class_axis;
  spec.smoothing = options.label_smoothing;
  spec.classWeights = options.class_weights;
  spec.pooling = parsePooling(options.pool);
  spec.temperature = options.temperature;
  checkSettings(spec);
  return spec;
}

DType LossSpec::labelDType(const TensorType& outputType, const TensorType& labels) const {
  const bool areClasses =
      kind == Kind::NextToken || (kind == Kind::CrossEntropy && !holdsProbabilities(outputType, labels));
  return areClasses ? DType::I64 : outputType.dtype;
}

Objective buildLoss(const LossSpec& spec, Value output, Value labels, Value isReal, int64_t examples) {
  if (!isFloat(output.dtype())) {
    reject("the loss needs floats, but the model's output is {}. Choose another with --model-output.",
           toString(output.type()));
  }
  output.graph().setOrigin("the loss");
  if (spec.countsClasses()) return crossEntropyLoss(spec, output, labels, isReal);
  if (!spec.isUsersOwn()) return elementwiseLoss(spec.kind, output, labels, isReal);
  if (output.rank() > 0 && output.dim(0) == examples) return addUp(output, {}, {}, isReal);
  if (isReal) reject("the model takes exactly {} examples, so its own loss needs batches of that many", examples);
  // One number for the whole batch stands for each of its examples.
  const Value count = full(output.graph(), {output.dtype(), {}}, static_cast<double>(examples));
  return {total(output) * (count / static_cast<double>(output.size())), count, {}};
}

}  // namespace onnxfit
