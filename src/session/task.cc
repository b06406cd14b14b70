#include "session/task.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "ir/builder.h"
#include "session/decoder_inputs.h"
#include "session/feeds.h"
#include "session/ragged_inputs.h"
#include "train/step.h"

namespace onnxfit {
namespace {

constexpr const char* kLabelsInput = "onnxfit::labels";
constexpr const char* kIsRealInput = "onnxfit::is_real";

/// The Softmax or Sigmoid that `name` is the result of, if any.
const onnx::NodeRecord* finalActivation(const onnx::GraphRecord& graph, const std::string& name) {
  const onnx::NodeRecord* node = graph.producerOf(name);
  for (size_t hops = 0; node && !node->inputs.empty() && hops < graph.nodes.size(); ++hops) {
    if (node->type == "Softmax" || node->type == "Sigmoid") return node;
    if (node->type != "Identity" && node->type != "Cast") break;
    node = graph.producerOf(node->inputs[0]);
  }
  return nullptr;
}

void checkTargets(const LossSpec& loss, const Tensor& labels) {
  for (int64_t i = 0; i < labels.size() && isFloat(labels.dtype()); ++i) {
    const double label = labels.real(i);
    if (!std::isfinite(label)) reject("{}: the label is {}. Remove or correct it.", describePosition(labels, i), label);
    if (loss.wantsLogits() && (label < 0 || label > 1)) {
      reject("{}: label {} is outside [0, 1], and this loss takes it as a probability.", describePosition(labels, i),
             label);
    }
  }
}

}  // namespace

void notify(const Observer& observer, const std::string& message) {
  if (observer.notice) observer.notice(message);
}

std::string chooseOutput(const onnx::Model& model, const std::string& requested) {
  if (requested.empty()) return model.graph.outputs.at(0).name;
  if (!model.graph.definedNames().contains(requested)) {
    reject("{}: there is no tensor \"{}\". The model's outputs are {}.", model.path, requested,
           quotedList(model.graph.outputNames()));
  }
  return requested;
}

std::string chooseLabels(const LossSpec& loss, const std::string& requested, const ArrayFile& file) {
  if (!requested.empty()) return requested;
  return loss.kind == LossSpec::Kind::NextToken && !file.contains("labels") ? "input_ids" : "labels";
}

Ints probeExamples(const Dataset& data, std::optional<int64_t> fixedBatch) {
  // Two, because some models treat an axis of size one differently.
  Ints examples = range(0, fixedBatch.value_or(2));
  for (int64_t& example : examples) example %= data.size();
  return examples;
}

Task::Task(const onnx::Model& model, const EvalOptions& options, const Observer& observer)
    : model_(model),
      observer_(observer),
      loss_(LossSpec::parse(options.loss)),
      labels_(options.labels),
      batchSize_(options.batch_size) {
  if (batchSize_ < 1) reject("--batch-size must be at least 1");
  loss_.classAxis = options.class_axis;
  tensor_ = chooseOutput(model, loss_.output.empty() ? options.model_output : loss_.output);
  const onnx::NodeRecord* activation = finalActivation(model.graph, tensor_);
  if (activation != nullptr && loss_.wantsLogits() &&
      (options.model_output.empty() || std::ranges::count(model.graph.outputNames(), tensor_) > 0)) {
    notify(observer, fmt::format("The output \"{}\" comes from a {}, so the loss reads that node's input, \"{}\".",
                                 tensor_, activation->type, activation->inputs[0]));
    tensor_ = activation->inputs[0];
    if (!loss_.classAxis && activation->type == "Softmax" && model.opset() >= 13) {
      loss_.classAxis = activation->integer("axis", -1);
    }
  }
  requireSupported(model, {tensor_});
  inputs_ = neededInputs(model, {tensor_});
  ragged_ = raggedInputs(model, {tensor_});
  fixedBatch_ = fixedBatchSize(inputs_);
}

Dataset Task::load(const ArrayFile& file, const StoredTensors& tensors) const {
  NamedTensors arrays = arraysFor(inputs_, file);
  if (const std::string notice = describeDecoderInputs(inputs_, arrays); !notice.empty()) {
    notify(observer_, fmt::format("{}: {}", file.path, notice));
  }
  const std::string labelsName = chooseLabels(loss_, labels_, file);
  NamedTensors known;
  if (loss_.kind != LossSpec::Kind::Output) {
    const Tensor& labels = file.get(labelsName, "the loss (--labels names another)");
    NamedTensors withLabels = arrays;
    withLabels[labelsName] = labels;
    Dataset all(file.path, withLabels, ragged_);
    Dataset inputs(file.path, arrays, ragged_);
    if (labels.rank() == 0) reject("{}: it needs a label for each example", describeArray(file.path, labelsName));
    const Ints probe = probeExamples(inputs, fixedBatch_);
    const Recipe plain{.settings = {.mode = onnx::Mode::Inference}, .tensors = {tensor_}};
    const Graph graph = importGraph(model_, tensors, plain, inputs.batch(probe), std::ssize(probe), known);
    const DType dtype = loss_.labelDType(graph.outputs[0].value.type(), all.batch(probe).at(labelsName).type());
    within(describeArray(file.path, labelsName), [&] {
      arrays[kLabelsInput] = convertLosslessly(labels, dtype);
      checkTargets(loss_, arrays[kLabelsInput]);
    });
  }
  Dataset data(file.path, std::move(arrays), ragged_);
  const Ints probe = probeExamples(data, fixedBatch_);
  Recipe full = recipe("", {.mode = onnx::Mode::Inference});
  full.addOutputs = [&, addLoss = full.addOutputs](Graph& graph, const Values& values, const NamedTensors& batch) {
    within(file.path, [&] { addLoss(graph, values, batch); });
  };
  checkIndicesAhead(importGraph(model_, tensors, full, data.batch(probe), std::ssize(probe), known), file.path,
                    data.arrays(),
                    [&](const std::string& input) { return input == kLabelsInput ? labelsName : input; });
  return data;
}

Recipe Task::recipe(std::string name, const onnx::ImportSettings& settings) const {
  const auto addLoss = [this, mode = settings.mode](Graph& graph, const Values& values, const NamedTensors& batch) {
    const auto fed = [&](const char* input) {
      return batch.contains(input) ? onnxfit::input(graph, input, batch.at(input).type()) : Value();
    };
    const Objective objective =
        buildLoss(loss_, values[0], fed(kLabelsInput), fed(kIsRealInput), countExamples(batch, ragged_));
    graph.outputs = {{kLossSumOutput, objective.sum}, {kCountOutput, objective.count}};
    if (objective.correct && mode != onnx::Mode::Training) graph.outputs.push_back({kCorrectOutput, objective.correct});
  };
  return {.name = std::move(name), .settings = settings, .tensors = {tensor_}, .addOutputs = addLoss};
}

NamedTensors Task::batchOf(Dataset& data, std::span<const int64_t> examples) const {
  const int64_t real = std::ssize(examples);
  if (real == fixedBatch_.value_or(real)) return data.batch(examples);
  Ints filled;
  Tensor isReal({DType::Bool, {fixedBatch_.value_or(real)}});
  for (int64_t i = 0; i < isReal.size(); ++i) {
    filled.push_back(examples[i % real]);
    isReal.setInteger(i, i < real ? 1 : 0);
  }
  NamedTensors batch = data.batch(filled);
  batch[kIsRealInput] = isReal;
  return batch;
}

void Task::addBatch(Session& session, const Recipe& recipe, Dataset& data, std::span<const int64_t> examples,
                    const NamedTensors& extra, Totals& totals, bool timed) const {
  NamedTensors inputs = batchOf(data, examples);
  Executable& executable = session.executable(recipe, inputs, fixedBatch_.value_or(std::ssize(examples)));
  if (timed) executable.startTiming();
  inputs.insert(extra.begin(), extra.end());
  const NamedTensors outputs = within(data.path(), [&] { return executable(inputs); });
  totals.lossSum += outputs.at(kLossSumOutput).real(0);
  totals.count += outputs.at(kCountOutput).real(0);
  if (outputs.contains(kCorrectOutput))
    totals.correct = totals.correct.value_or(0) + outputs.at(kCorrectOutput).real(0);
  if (outputs.contains(kGradientNormOutput)) totals.gradientNorm = outputs.at(kGradientNormOutput).real(0);
}

Evaluation Task::evaluate(Session& session, Dataset& data) const {
  const Recipe evaluation = recipe("evaluate", {.mode = onnx::Mode::Inference});
  const Ints order = range(0, data.size());
  const int64_t size = fixedBatch_.value_or(batchSize_);
  Totals totals;
  for (int64_t first = 0; first < data.size(); first += size) {
    const auto examples = std::span(order).subspan(first, std::min(size, data.size() - first));
    addBatch(session, evaluation, data, examples, randomKey(RandomStream(0), first), totals);
    if (!std::isfinite(totals.lossSum)) {
      reject("{}: the loss is {} on examples {} to {}. Check them, and the model's weights, for infinities and NaN.",
             data.path(), totals.lossSum, first, examples.back());
    }
  }
  if (totals.count == 0) reject("{}: every label is {}, so there is nothing to evaluate", data.path(), kIgnoredLabel);
  Evaluation result{.loss = totals.loss(), .examples = data.size()};
  if (totals.correct) result.accuracy = *totals.correct / totals.count;
  return result;
}

}  // namespace onnxfit
