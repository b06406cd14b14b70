#include "session/task.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "ir/builder.h"
#include "onnx/collectives.h"
#include "session/decoder_inputs.h"
#include "session/feeds.h"
#include "session/padding_probe.h"
#include "session/ragged_inputs.h"
#include "train/step.h"

namespace onnxfit {
namespace {

/// The Softmax or Sigmoid that `name` is the result of, but for nodes of the `passing` types.
const onnx::NodeRecord* finalActivation(const onnx::GraphRecord& graph, const std::string& name,
                                        const std::set<std::string>& passing) {
  const onnx::NodeRecord* node = graph.producerOf(name);
  for (; node != nullptr && !node->inputs.empty(); node = graph.producerOf(node->inputs[0])) {
    if (node->type == "Softmax" || node->type == "Sigmoid") return node;
    if (!passing.contains(node->type)) break;
  }
  return nullptr;
}

/// Rearranges the logits as `y` rearranges their softmax or sigmoid.
Value withoutActivation(Value y) {
  if (y.op() == Op::Softmax || y.op() == Op::Sigmoid) return y.operand(0);
  if (y.node().operands.size() != 1) return y;
  return y.graph().addLike(y.node(), {withoutActivation(y.operand(0))}).result();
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

std::shared_ptr<const Graph> importProbe(const onnx::Model& model, const StoredTensors& tensors, const Recipe& recipe,
                                         const Batch& batch, ProbeCache* cache) {
  constexpr size_t kMostProbes = 64;
  std::string key = recipe.addOutputs ? "loss" : "model";
  for (const auto& [name, array] : batch.arrays) key += '\0' + name + toString(array.type());
  if (cache != nullptr && cache->contains(key)) return cache->at(key);
  NamedTensors shapesFrom;
  auto graph = std::make_shared<const Graph>(importGraph(model, tensors, recipe, batch, &shapesFrom));
  if (cache == nullptr || !shapesFrom.empty()) return graph;
  if (cache->size() >= kMostProbes) cache->clear();
  return (*cache)[key] = graph;
}

}  // namespace

void Totals::add(const Totals& other) {
  lossSum += other.lossSum;
  count += other.count;
  if (other.correct) correct = correct.value_or(0) + *other.correct;
}

Evaluation Totals::evaluation(const std::string& path, int64_t examples) const {
  if (count == 0) reject("{}: every label is {}, so there is nothing to evaluate", path, kIgnoredLabel);
  return {.loss = loss(), .accuracy = correct ? std::optional(*correct / count) : std::nullopt, .examples = examples};
}

void Totals::add(const NamedTensors& outputs) {
  if (outputs.empty()) return;
  lossSum += outputs.at(kLossSumOutput).real(0);
  count += outputs.at(kCountOutput).real(0);
  if (outputs.contains(kCorrectOutput)) correct = correct.value_or(0) + outputs.at(kCorrectOutput).real(0);
  if (outputs.contains(kGradientNormOutput)) gradientNorm = outputs.at(kGradientNormOutput).real(0);
}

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

Batch probeBatch(Dataset& data, std::optional<int64_t> fixedBatch) {
  // Two, because some models treat an axis of size one differently.
  Ints examples = range(0, fixedBatch.value_or(2));
  for (int64_t& example : examples) example %= data.size();
  return {data.batch(examples), std::ssize(examples)};
}

Task::Task(const onnx::Model& model, const EvalOptions& options, int64_t replicas, const Observer& observer)
    : model_(model),
      observer_(observer),
      loss_(LossSpec::parse(options.loss)),
      labels_(options.labels),
      batchSize_(options.batch_size),
      keepsPadding_(options.keep_padding),
      replicas_(replicas) {
  if (batchSize_ < 1) reject("--batch-size must be at least 1");
  loss_.classAxis = options.class_axis;
  tensor_ = chooseOutput(model, loss_.output.empty() ? options.model_output : loss_.output);
  if (loss_.wantsLogits() &&
      (options.model_output.empty() || std::ranges::count(model.graph.outputNames(), tensor_) > 0)) {
    findLogits();
  }
  requireSupported(model, {tensor_});
  inputs_ = neededInputs(model, {tensor_});
  if (inputs_.empty()) {
    reject("{}: \"{}\" depends on none of the model's inputs, so the data cannot change it. The outputs are {}.",
           model.path, tensor_, quotedList(model.graph.outputNames()));
  }
  ragged_ = raggedInputs(model, {tensor_});
  fixedBatch_ = fixedBatchSize(inputs_);
}

void Task::findLogits() {
  const onnx::NodeRecord* activation = finalActivation(
      model_.graph, tensor_, {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"});
  if (activation == nullptr) return;
  notify(observer_, fmt::format("The output \"{}\" comes from a {}, so the loss reads that node's input, \"{}\".",
                                tensor_, activation->type, activation->inputs[0]));
  isRearrangedActivation_ = finalActivation(model_.graph, tensor_, {"Identity", "Cast"}) == nullptr;
  if (isRearrangedActivation_) return;
  tensor_ = activation->inputs[0];
  if (!loss_.classAxis && activation->type == "Softmax" && model_.opset() >= 13) {
    loss_.classAxis = activation->integer("axis", -1);
  }
}

Dataset Task::load(const ArrayFile& file, const StoredTensors& tensors, ProbeCache* cache) const {
  NamedTensors arrays = arraysFor(inputs_, file);
  if (const std::string notice = describeDecoderInputs(inputs_, arrays); !notice.empty()) {
    notify(observer_, fmt::format("{}: {}", file.path, notice));
  }
  const std::string labelsName = chooseLabels(loss_, labels_, file);
  if (loss_.kind != LossSpec::Kind::Output) {
    const Tensor& labels = file.get(labelsName, "the loss (--labels names another)");
    NamedTensors withLabels = arrays;
    withLabels[labelsName] = labels;
    Dataset all(file.path, withLabels, ragged_);
    Dataset inputs(file.path, arrays, ragged_);
    if (labels.rank() == 0) reject("{}: it needs a label for each example", describeArray(file.path, labelsName));
    const Recipe plain{.settings = {.mode = onnx::Mode::Inference, .replicas = replicas_}, .tensors = {tensor_}};
    const auto graph = importProbe(model_, tensors, plain, probeBatch(inputs, fixedBatch_), cache);
    const DType dtype =
        loss_.labelDType(graph->outputs[0].value.type(), probeBatch(all, fixedBatch_).typeOf(labelsName));
    within(describeArray(file.path, labelsName), [&] {
      arrays[kLabelsInput] = convertLosslessly(labels, dtype);
      checkTargets(loss_, arrays[kLabelsInput]);
    });
    const bool areTokens = labels_.empty() && labelsName == "input_ids";
    if (areTokens && file.arrays.contains(kMaskInput) && contains(file.arrays.at(kMaskInput).integers(), 0)) {
      notify(observer_,
             fmt::format("{}: the labels are \"input_ids\", padding included. To leave that out, add an array "
                         "\"labels\" that has {} in its place.",
                         file.path, kIgnoredLabel));
    }
  }
  Dataset data(file.path, std::move(arrays), ragged_);
  Recipe full = recipe("", {.mode = onnx::Mode::Inference});
  full.addOutputs = [&, addLoss = full.addOutputs](Graph& graph, const Values& values, const Batch& batch) {
    within(file.path, [&] { addLoss(graph, values, batch); });
  };
  checkIndicesAhead(*importProbe(model_, tensors, full, probeBatch(data, fixedBatch_), cache), file.path, data.arrays(),
                    [&](const std::string& input) { return input == kLabelsInput ? labelsName : input; });
  return data;
}

Recipe Task::recipe(std::string name, onnx::ImportSettings settings) const {
  settings.replicas = replicas_;
  const auto addLoss = [this, mode = settings.mode](Graph& graph, const Values& values, const Batch& batch) {
    const auto fed = [&](const char* input) {
      return batch.arrays.contains(input) ? onnxfit::input(graph, input, batch.typeOf(input)) : Value();
    };
    const Value output = isRearrangedActivation_ ? withoutActivation(values[0]) : values[0];
    const Objective objective = buildLoss(loss_, output, fed(kLabelsInput), fed(kIsRealInput), batch.examples);
    graph.outputs = {{kLossSumOutput, objective.sum}, {kCountOutput, objective.count}};
    if (objective.correct && mode != onnx::Mode::Training) graph.outputs.push_back({kCorrectOutput, objective.correct});
  };
  return {.name = std::move(name), .settings = settings, .tensors = {tensor_}, .addOutputs = addLoss};
}

Batcher Task::batcher(bool isCoupled) const {
  // A fixed batch is often of one example. Replicas then do better to take one each than to divide it.
  const bool isPerReplica = onnx::usesCollectives(model_) || (fixedBatch_ && !isCoupled);
  return {.replicas = replicas_, .fixedSize = fixedBatch_, .isPerReplica = isPerReplica && replicas_ > 1};
}

Padding Task::findPadding(const Dataset& data) const {
  if (keepsPadding_) return {};
  const bool hasClasses = loss_.countsClasses() && !isFloat(data.arrays().at(kLabelsInput).dtype());
  return Padding::find(data, inputs_, hasClasses ? kLabelsInput : "");
}

Padding Task::confirmPadding(Session& session, Padding padding, const Dataset& data,
                             onnx::ImportSettings settings) const {
  if (padding.isEmpty()) return {};
  Recipe probe = recipe(fmt::format("probe {}", static_cast<int>(settings.mode)), settings);
  if (!padding.arrays.contains(kLabelsInput)) {
    // A large loss would drown a small change in what it reads.
    probe.addOutputs = [addLoss = probe.addOutputs](Graph& graph, const Values& values, const Batch& batch) {
      addLoss(graph, values, batch);
      graph.outputs.push_back({"onnxfit::prediction", values[0]});
    };
  }
  if (ignoresPadding(session, probe, data, padding, fixedBatch_.value_or(2))) return padding;
  if (session.communicator().rank() == 0) {
    notify(observer_, fmt::format("{}: the loss depends on the padding, so batches keep all {} positions.", data.path(),
                                  padding.paddedLength));
  }
  return {};
}

Evaluation Task::evaluate(Session& session, const Batcher& batcher, const Dataset& examples, const Padding& padding,
                          int64_t parts) const {
  return addUp(session, batcher, examples, padding, parts).evaluation(examples.path(), examples.size());
}

Totals Task::addUp(Session& session, const Batcher& batcher, const Dataset& examples, const Padding& padding,
                   int64_t parts) const {
  Recipe evaluation = recipe("evaluate", {.mode = onnx::Mode::Inference});
  if (batcher.isPerReplica) evaluation.complete = sumOutputsOverReplicas;
  Dataset data = examples.share();
  const int64_t size = batcher.capacity().value_or(std::min(ceilDiv(batchSize_, parts), data.size()));
  Totals totals;
  for (int64_t first = 0; first < data.size(); first += size) {
    if (observer_.batch && session.communicator().rank() == 0) observer_.batch();
    const int64_t end = std::min(first + size, data.size());
    const Ints chosen = range(first, end);
    const Batch batch = padding.cut(batcher.batch(data, chosen), padding.lengthFor(chosen));
    Executable& executable = session.executable(evaluation, batch);
    totals.add(within(data.path(), [&] { return executable(batch.inputs(RandomStream(0), first)); }));
    if (!std::isfinite(totals.lossSum)) {
      reject("{}: the loss is {} on examples {} to {}. Check them, and the model's weights, for infinities and NaN.",
             data.path(), totals.lossSum, first, end - 1);
    }
  }
  return totals;
}

}  // namespace onnxfit
