#include "train/losses/labelled.h"

#include <algorithm>
#include <cmath>

#include "base/notice.h"
#include "data/batcher.h"
#include "data/streaming.h"
#include "ir/builder.h"
#include "onnx/name_index.h"

namespace onnxfit {
namespace {

/// The Softmax or Sigmoid that a tensor is the result of, but for nodes of the `passing` types.
const onnx::NodeRecord* finalActivation(onnx::Definition tensor, std::initializer_list<std::string_view> passing) {
  while (tensor.is(passing)) tensor = tensor.operand(0);
  return tensor.is({"Softmax", "Sigmoid"}) && !tensor.node->inputs.empty() ? tensor.node : nullptr;
}

/// Rearranges the logits as `y` rearranges their softmax or sigmoid.
Value withoutActivation(Value y) {
  const auto isActivation = [](Value x) { return x.op() == Op::Softmax || x.op() == Op::Sigmoid; };
  std::vector<const Node*> moves;
  for (; !isActivation(y) && y.node().operands.size() == 1; y = y.operand(0)) moves.push_back(&y.node());
  if (isActivation(y)) y = y.operand(0);
  std::ranges::reverse(moves);
  for (const Node* move : moves) y = y.graph().addLike(*move, {y}).result();
  return y;
}

void checkTargets(const Tensor& labels, bool areProbabilities) {
  Sweep sweep(labels);
  for (int64_t i = 0; i < labels.size() && isFloat(labels.dtype()); ++i) {
    sweep.reach(i);
    const double label = labels.real(i);
    if (!std::isfinite(label)) reject("{}: the label is {}. Remove or correct it.", describePosition(labels, i), label);
    if (areProbabilities && (label < 0 || label > 1)) {
      reject("{}: label {} is outside [0, 1], and this loss takes it as a probability.", describePosition(labels, i),
             label);
    }
  }
}

bool hasZero(const Tensor& array) {
  return findPosition(array, [&](int64_t i) { return array.integer(i) == 0; }).has_value();
}

}  // namespace

LabelledObjective::Target LabelledObjective::findTarget(const ObjectiveContext& context, Reads reads) {
  const onnx::Model& model = context.model;
  const std::string output = chooseOutput(model, context.options.model_output);
  if (reads == Reads::Output || std::ranges::count(model.graph.outputNames(), output) == 0) return {output};
  const onnx::NameIndex names(model.graph);
  const onnx::NodeRecord* activation = finalActivation(
      names.find(output), {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"});
  if (activation == nullptr) return {output};
  notify(context.observer, "The output \"{}\" comes from a {}, so the loss reads that node's input, \"{}\".", output,
         activation->type, activation->inputs[0]);
  if (finalActivation(names.find(output), {"Identity", "Cast"}) == nullptr) return {output, /*isRearranged=*/true};
  const bool hasAxis = activation->type == "Softmax" && model.opset() >= 13;
  return {activation->inputs[0], false, hasAxis ? std::optional(activation->integer("axis", -1)) : std::nullopt};
}

LabelledObjective::LabelledObjective(const ObjectiveContext& context, Reads reads)
    : LabelledObjective(context, reads, findTarget(context, reads)) {}

LabelledObjective::LabelledObjective(const ObjectiveContext& context, Reads reads, const Target& target)
    : Objective(context.model, {target.tensor}),
      options_(context.options),
      reads_(reads),
      isRearranged_(target.isRearranged) {
  if (!options_.class_axis) options_.class_axis = target.classAxis;
}

void LabelledObjective::addTargets(NamedTensors& arrays, const ArrayFile& file, const TensorType& output,
                                   const Observer& observer) const {
  const std::string name = chooseLabels(options_, file);
  const Tensor& labels = file.get(name, formatMessage("the loss (--labels names another)"));
  NamedTensors withLabels = arrays;
  withLabels[name] = labels;
  const Dataset counted(file.path, withLabels, inputs().ragged);  // Rejects another number of labels, by their name.
  if (labels.rank() == 0) reject("{}: it needs a label for each example", describeArray(file.path, name));
  const TensorType sample = sampleBatch(counted, inputs().fixedBatch).typeOf(name);
  within(describeArray(file.path, name), [&] {
    arrays[kLabelsInput] = convertLosslessly(labels, areClasses(output, sample) ? DType::I64 : output.dtype);
    checkTargets(arrays[kLabelsInput], reads_ == Reads::Logits);
  });
  const bool areTokens = options_.labels.empty() && name == "input_ids";
  if (areTokens && file.arrays.contains(kMaskInput) && hasZero(file.arrays.at(kMaskInput))) {
    notify(
        observer,
        "{}: the labels are \"input_ids\", padding included. To leave that out, add an array \"labels\" that has {} in "
        "its place.",
        file.path, kIgnoredLabel);
  }
}

std::string LabelledObjective::nameInFile(const std::string& array, const ArrayFile& file) const {
  return array == kLabelsInput ? chooseLabels(options_, file) : array;
}

Padding LabelledObjective::findPadding(const Dataset& data) const {
  return Padding::find(data, inputs().records, isFloat(data.arrays().at(kLabelsInput).dtype()) ? "" : kLabelsInput);
}

LossTerms LabelledObjective::loss(const Values& values, const Batch& batch, const onnx::ImportSettings&) const {
  const Value output = beginLoss(isRearranged_ ? withoutActivation(values[0]) : values[0]);
  return compareWithLabels(output, batch.inputOf(output.graph(), kLabelsInput),
                           batch.inputOf(output.graph(), kIsRealInput));
}

std::unique_ptr<Objective> makeElementwise(const ObjectiveContext& context, LabelledObjective::Reads reads,
                                           ElementLoss loss) {
  struct Elementwise : LabelledObjective {
    Elementwise(const ObjectiveContext& context, Reads reads, ElementLoss function)
        : LabelledObjective(context, reads), compareElements(function) {}

    LossTerms compareWithLabels(Value output, Value labels, Value isReal) const override {
      if (withoutOnes(labels.shape()) != withoutOnes(output.shape())) {
        reject(
            "in a batch of {}, labels of shape {} do not fit the model's output {}. Check --model-output, or add a "
            "--head.",
            labels.dim(0), toString(labels.shape()), toString(output.shape()));
      }
      const auto [losses, isCorrect] = compareElements(reshape(output, labels.shape()), labels);
      return LossTerms::addUp(losses, {}, isCorrect, isReal);
    }

    ElementLoss compareElements;
  };
  return std::make_unique<Elementwise>(context, reads, loss);
}

Shape LabelledObjective::withoutOnes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace onnxfit
