#include "train/loss.h"

#include <algorithm>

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

/// Sums terms that have the examples along their first axis. `counts` and `isCorrect` may be null.
Objective addUp(Value losses, Value counts, Value isCorrect, Value isReal) {
  if (!counts) counts = full(losses.graph(), {DType::Bool, losses.shape()}, 1);
  if (isReal) counts = counts & reshape(isReal, joined(isReal.shape(), Shape(losses.rank() - 1, 1)));
  const auto tally = [&](Value flags) { return total(cast(flags, losses.dtype())); };
  return {total(select(counts, losses, 0.0)), tally(counts), isCorrect ? tally(isCorrect & counts) : Value()};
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

Objective crossEntropyLoss(const LossSpec& spec, Value output, Value labels, Value isReal) {
  const int64_t axis = findClassAxis(spec, output, labels);
  const int64_t last = output.rank() - 1;
  const Value logits = moveAxis(output, axis, last);
  // On the same matrix as the cross-entropy, so that both can take it in chunks.
  const Value predicted = reshape(argMax(flatten(logits, last), 1), sublist(logits.shape(), 0, last));
  if (isFloat(labels.dtype())) {
    const Value wanted = moveAxis(labels, axis, last);
    const Value losses = -squeeze(sum(wanted * logSoftmax(logits, last), {last}), last);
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
  return addUp(crossEntropy(logits, labels), lessEqual(0.0, labels), equal(predicted, labels), isReal);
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

}  // namespace

LossSpec LossSpec::parse(const std::string& text) {
  constexpr std::string_view kOutputPrefix = "output:";
  if (text == "cross-entropy") return {Kind::CrossEntropy};
  if (text == "next-token") return {Kind::NextToken};
  if (text == "mse") return {Kind::MeanSquared};
  if (text == "l1") return {Kind::MeanAbsolute};
  if (text == "bce") return {Kind::BinaryCrossEntropy};
  if (text.starts_with(kOutputPrefix) && text != kOutputPrefix)
    return {Kind::Output, text.substr(kOutputPrefix.size())};
  reject("{}: choose cross-entropy, next-token, mse, l1, bce or output:NAME.",
         text.empty() ? "--loss is missing" : fmt::format("--loss \"{}\" is unknown", text));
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
  if (spec.kind != Kind::Output) return elementwiseLoss(spec.kind, output, labels, isReal);
  if (output.rank() > 0 && output.dim(0) == examples) return addUp(output, {}, {}, isReal);
  if (isReal) reject("the model takes exactly {} examples, so its own loss needs batches of that many", examples);
  // One number for the whole batch stands for each of its examples.
  const Value count = full(output.graph(), {output.dtype(), {}}, static_cast<double>(examples));
  return {total(output) * (count / static_cast<double>(output.size())), count, {}};
}

}  // namespace onnxfit
