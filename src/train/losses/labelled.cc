#include "train/losses/labelled.h"

#include <algorithm>
#include <cmath>

#include "base/notice.h"
#include "data/batcher.h"
#include "data/streaming.h"
#include "ir/builder.h"
#include "ir/collective.h"

namespace onnxfit {
namespace {

Shape withoutOnes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

void checkTargets(const Tensor& labels, bool areProbabilities, bool mayBeIgnored) {
  Sweep sweep(labels);
  for (int64_t i = 0; i < labels.size() && isFloat(labels.dtype()); ++i) {
    constexpr int64_t kAtOnce = 1 << 14;
    sweep.reach(i);
    if (!areProbabilities && i % kAtOnce == 0 &&
        chunkOf(labels, {i, std::min(kAtOnce, labels.size() - i)}).allFinite()) {
      i += kAtOnce - 1;
      continue;
    }
    const double label = labels.real(i);
    if (!std::isfinite(label)) reject("{}: the label is {}. Remove or correct it.", describePosition(labels, i), label);
    if (areProbabilities && (label < 0 || label > 1) && !(mayBeIgnored && label == kIgnoredLabel)) {
      reject("{}: label {} is outside [0, 1], and this loss takes it as a probability.", describePosition(labels, i),
             label);
    }
  }
}

/// Labels that are the model's own numbers for its classes become those classes' places.
Tensor placesOf(const Tensor& labels, const Ints& classes) {
  Tensor places(labels.type());
  for (int64_t i = 0; i < labels.size(); ++i) {
    const int64_t label = labels.integer(i);
    const auto found = std::ranges::find(classes, label);
    if (found == classes.end() && label != kIgnoredLabel) {
      reject("{}: label {} is not among the model's classes, {}. For new classes, add a --head.",
             describePosition(labels, i), label, toString(classes));
    }
    places.setInteger(i, found == classes.end() ? label : found - classes.begin());
  }
  return places;
}

}  // namespace

LabelledObjective::LabelledObjective(const ObjectiveContext& context, Reads reads)
    : Objective(context, {chooseOutput(context.model, context.options.model_output)}),
      options_(context.options),
      reads_(reads) {
  using enum Divergence::Of;
  if (context.teacher != nullptr)
    divergence_.emplace(context, reads == Reads::Logits ? Classes : reads == Reads::LogOdds ? Flags : Numbers);
  if (!context.hasNewHead && context.options.model_output.empty()) classes_ = findClassNumbers(context.model);
  if (reads < Reads::Logits || !isProbability(facts().meaning)) return;
  notify(context.observer, "The output \"{}\" holds {}, since {}. So the loss reads the logits behind them.",
         tensors()[0], nameOf(facts().meaning), facts().reason);
}

std::optional<int64_t> LabelledObjective::classAxis() const {
  const std::optional<int64_t> axis = facts().classAxis;
  return axis && axis < facts().exampleAxis ? *axis + 1 : axis;
}

// Labels for each position lie like the output.
ExampleAxes LabelledObjective::targetAxes(const NamedTensors& arrays) const {
  const int64_t axis = facts().exampleAxis.value_or(0);
  if (axis == 0 || arrays.at(kLabelsInput).rank() <= axis) return {};
  return {{kLabelsInput, axis}};
}

void LabelledObjective::addTargets(NamedTensors& arrays, const ArrayFile& file, const TensorType& output) const {
  const std::string name = chooseLabels(options_, file);
  const Tensor& labels = file.get(name, formatMessage("the loss (--labels names another)"));
  if (labels.rank() == 0) reject("{}: it needs a label for each example", describeArray(file.path, name));
  NamedTensors withLabels = arrays;
  withLabels[name] = arrays[kLabelsInput] = labels;
  ExampleAxes axes;
  for (const auto& [ignored, axis] : targetAxes(arrays)) axes[name] = axis;
  // This rejects another number of labels, by their name.
  const TensorType sample =
      sampleBatch(inputs().datasetOf(file.path, withLabels, axes), inputs().fixedBatch).typeOf(name);
  TensorType examplesFirst = output;
  if (const int64_t axis = facts().exampleAxis.value_or(0); axis > 0)
    std::rotate(examplesFirst.shape.begin(), examplesFirst.shape.begin() + axis,
                examplesFirst.shape.begin() + axis + 1);
  within(describeArray(file.path, name), [&] {
    const bool holdsClasses = areClasses(examplesFirst, sample);
    Tensor& converted = arrays[kLabelsInput] = convertLosslessly(labels, holdsClasses ? DType::I64 : output.dtype);
    checkTargets(converted, reads_ != Reads::Output, /*mayBeIgnored=*/reads_ != Reads::Logits);
    // Prepared data numbers its classes by their places.
    if (holdsClasses && !classes_.empty() && !file.contains("label_names") && !file.texts.contains("label_names"))
      converted = placesOf(converted, classes_);
  });
}

std::string LabelledObjective::nameInFile(const std::string& array, const ArrayFile& file) const {
  return array == kLabelsInput ? chooseLabels(options_, file) : array;
}

LossTerms LabelledObjective::loss(const Values& values, const Batch& batch, const onnx::ImportSettings&) const {
  Graph& graph = values[0].graph();
  beginLoss(values[0]);
  const Meaning meaning = facts().meaning;
  const Value output = examplesFirst(reads_ == Reads::Logits    ? logitsOf(values[0], meaning)
                                     : reads_ == Reads::LogOdds ? logOddsOf(values[0], meaning)
                                                                : values[0]);
  const Value labels = batch.inputOf(graph, kLabelsInput);
  LossTerms terms = compareWithLabels(output, labels, realElements(output, batch));
  if (!divergence_) return terms;
  // The teacher counts wherever a label does, so that both means have one divisor.
  Values both = {output, divergence_->targetFor(output, values.back())};
  for (Value& x : both) x = reads_ == Reads::Logits ? moveAxis(x, findClassAxis(output, labels), x.rank() - 1) : x;
  const Value counts = less(0.0, terms.summands.at(1));
  const Value distances = select(counts, reshape(divergence_->between(both[0], both[1]), counts.shape()), 0.0);
  LossTerms mixed = terms;
  mixed.summands[0] = (1 - options_.teacher_weight) * terms.summands[0] + options_.teacher_weight * distances;
  mixed.sum = total(mixed.summands[0]);
  return mixed;
}

int64_t LabelledObjective::findClassAxis(Value scores, Value labels) const {
  const auto fits = [&](int64_t axis) {
    return axis >= 0 && axis < scores.rank() && scores.rank() > 1 &&
           (holdsProbabilities(scores.type(), labels.type()) ||
            withoutOnes(replaced(scores.shape(), axis, 1)) == withoutOnes(labels.shape()));
  };
  Ints candidates = {scores.rank() - 1, 1};
  if (const auto axis = classAxis()) candidates.insert(candidates.begin(), *axis);
  if (facts().meaning == Meaning::Distribution) candidates.resize(1);
  // Probabilities fit any axis, and so can class numbers.
  const bool isOpen = !classAxis() && scores.rank() > 2 && scores.dim(1) > 1 && fits(1) && fits(scores.rank() - 1) &&
                      facts().tokenAxis != 1;
  if (isOpen && !options_.class_axis) {
    reject("the classes could be on axis 1 or axis {} of the model's output {}. Say which with --class-axis.",
           scores.rank() - 1, toString(scores.shape()));
  }
  if (const auto axis = options_.class_axis) candidates = {*axis < 0 ? *axis + scores.rank() : *axis};
  const auto found = std::ranges::find_if(candidates, fits);
  if (found == candidates.end()) {
    reject(
        "in a batch of {}, labels of shape {} do not fit the model's output {} without its class axis. Check "
        "--model-output and --class-axis, or add --head classifier:N.",
        labels.dim(0), toString(labels.shape()), toString(scores.shape()));
  }
  return *found;
}

Value LabelledObjective::inShapeOf(Value labels, Value output) {
  if (withoutOnes(labels.shape()) == withoutOnes(output.shape())) return reshape(output, labels.shape());
  reject(
      "in a batch of {}, labels of shape {} do not fit the model's output {}. Check --model-output, or add a --head.",
      labels.dim(0), toString(labels.shape()), toString(output.shape()));
}

bool LabelledObjective::holdsProbabilities(const TensorType& output, const TensorType& labels) {
  return labels.shape == output.shape && labels.rank() > 1 && labels.size() > labels.shape[0];
}

std::unique_ptr<Objective> makeElementwise(const ObjectiveContext& context, ElementLoss loss) {
  struct Elementwise : LabelledObjective {
    Elementwise(const ObjectiveContext& context, ElementLoss function)
        : LabelledObjective(context, Reads::Output), compareElements(std::move(function)) {}

    LossTerms compareWithLabels(Value output, Value labels, Value isReal) const override {
      return LossTerms::addUp(compareElements(inShapeOf(labels, output), labels), {}, {}, isReal);
    }

    ElementLoss compareElements;
  };
  return std::make_unique<Elementwise>(context, std::move(loss));
}

}  // namespace onnxfit
