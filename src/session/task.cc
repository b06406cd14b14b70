#include "session/task.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "data/streaming.h"
#include "ir/builder.h"
#include "onnx/collectives.h"
#include "onnx/name_index.h"
#include "session/decoder_inputs.h"
#include "session/feeds.h"
#include "session/padding_probe.h"
#include "session/ragged_inputs.h"
#include "train/step.h"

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

void checkTargets(const LossSpec& loss, const Tensor& labels) {
  Sweep sweep(labels);
  for (int64_t i = 0; i < labels.size() && isFloat(labels.dtype()); ++i) {
    sweep.reach(i);
    const double label = labels.real(i);
    if (!std::isfinite(label)) reject("{}: the label is {}. Remove or correct it.", describePosition(labels, i), label);
    if (loss.wantsLogits() && (label < 0 || label > 1)) {
      reject("{}: label {} is outside [0, 1], and this loss takes it as a probability.", describePosition(labels, i),
             label);
    }
  }
}

bool hasZero(const Tensor& array) {
  return findPosition(array, [&](int64_t i) { return array.integer(i) == 0; }).has_value();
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
  predictions += other.predictions;
  if (other.correct) correct = correct.value_or(0) + *other.correct;
}

Evaluation Totals::evaluation(const std::string& path, int64_t examples) const {
  if (count == 0)
    reject("{}: every label is {}, or of a class without weight, so there is nothing to evaluate", path, kIgnoredLabel);
  return {
      .loss = loss(), .accuracy = correct ? std::optional(*correct / predictions) : std::nullopt, .examples = examples};
}

void Totals::add(const NamedTensors& outputs) {
  if (outputs.empty()) return;
  lossSum += outputs.at(kLossSumOutput).real(0);
  count += outputs.at(kCountOutput).real(0);
  if (outputs.contains(kCorrectOutput)) correct = correct.value_or(0) + outputs.at(kCorrectOutput).real(0);
  predictions += outputs.at(outputs.contains(kPredictionsOutput) ? kPredictionsOutput : kCountOutput).real(0);
  if (outputs.contains(kGradientNormOutput)) gradientNorm = outputs.at(kGradientNormOutput).real(0);
  isSkipped = outputs.contains(kSkippedOutput) && outputs.at(kSkippedOutput).integer(0) != 0;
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
      loss_(LossSpec::parse(options)),
      labels_(options.labels),
      batchSize_(options.batch_size),
      keepsPadding_(options.keep_padding),
      replicas_(replicas) {
  if (batchSize_ < 1) reject("--batch-size must be at least 1");
  tensor_ = chooseOutput(model, loss_.output.empty() ? options.model_output : loss_.output);
  if (loss_.kind == LossSpec::Kind::Graph) {
    if (!options.model_output.empty()) reject("--model-output has no use: a loss graph's inputs name what it reads");
    tensor_ = lossGraph_.emplace(loss_.file, model, labels_).modelOutputs()[0];
  }
  if (loss_.wantsLogits() &&
      (options.model_output.empty() || std::ranges::count(model.graph.outputNames(), tensor_) > 0)) {
    findLogits();
  }
  requireSupported(model, lossTensors());
  inputs_ = neededInputs(model, lossTensors());
  if (inputs_.empty()) {
    reject("{}: \"{}\" depends on none of the model's inputs, so the data cannot change it. The outputs are {}.",
           model.path, tensor_, quotedList(model.graph.outputNames()));
  }
  ragged_ = raggedInputs(model, lossTensors());
  fixedBatch_ = fixedBatchSize(inputs_);
  if (loss_.kind == LossSpec::Kind::Contrastive) checkPairsFit();
}

void Task::checkPairsFit() const {
  if (batchSize_ < 2) reject("--loss contrastive needs a --batch-size of 2 or more: the other pairs are the negatives");
  if (fixedBatch_) {
    reject("{}: --loss contrastive needs a dynamic batch size, but the model's is {}. Export it with a dynamic one.",
           model_.path, *fixedBatch_);
  }
  if (!ragged_.empty() || onnx::usesCollectives(model_)) {
    reject("{}: --loss contrastive does not support a model with {}", model_.path,
           ragged_.empty() ? "collectives" : "embedding bags that take offsets");
  }
}

void Task::findLogits() {
  const onnx::NameIndex names(model_.graph);
  const onnx::NodeRecord* activation = finalActivation(
      names.find(tensor_), {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"});
  if (activation == nullptr) return;
  notify(observer_, fmt::format("The output \"{}\" comes from a {}, so the loss reads that node's input, \"{}\".",
                                tensor_, activation->type, activation->inputs[0]));
  isRearrangedActivation_ = finalActivation(names.find(tensor_), {"Identity", "Cast"}) == nullptr;
  if (isRearrangedActivation_) return;
  tensor_ = activation->inputs[0];
  if (!loss_.classAxis && activation->type == "Softmax" && model_.opset() >= 13) {
    loss_.classAxis = activation->integer("axis", -1);
  }
}

std::shared_ptr<const Graph> Task::probeGraph(const std::string& path, const NamedTensors& inputs,
                                              const StoredTensors& tensors, ProbeCache* cache) const {
  Dataset data(path, inputs, ragged_);
  const Recipe plain{.settings = {.mode = onnx::Mode::Inference, .replicas = replicas_}, .tensors = {tensor_}};
  return importProbe(model_, tensors, plain, probeBatch(data, fixedBatch_), cache);
}

void Task::addLabels(NamedTensors& arrays, const ArrayFile& file, const StoredTensors& tensors,
                     ProbeCache* cache) const {
  const std::string labelsName = chooseLabels(loss_, labels_, file);
  const Tensor& labels = file.get(labelsName, "the loss (--labels names another)");
  NamedTensors withLabels = arrays;
  withLabels[labelsName] = labels;
  Dataset all(file.path, withLabels, ragged_);
  if (labels.rank() == 0) reject("{}: it needs a label for each example", describeArray(file.path, labelsName));
  const TensorType output = probeGraph(file.path, arrays, tensors, cache)->outputs[0].value.type();
  const DType dtype = loss_.labelDType(output, probeBatch(all, fixedBatch_).typeOf(labelsName));
  within(describeArray(file.path, labelsName), [&] {
    arrays[kLabelsInput] = convertLosslessly(labels, dtype);
    checkTargets(loss_, arrays[kLabelsInput]);
  });
  const bool areTokens = labels_.empty() && labelsName == "input_ids";
  if (areTokens && file.arrays.contains(kMaskInput) && hasZero(file.arrays.at(kMaskInput))) {
    notify(observer_, fmt::format("{}: the labels are \"input_ids\", padding included. To leave that out, add an array "
                                  "\"labels\" that has {} in its place.",
                                  file.path, kIgnoredLabel));
  }
}

void Task::addSecondMembers(NamedTensors& arrays, const ArrayFile& file, const StoredTensors& tensors,
                            ProbeCache* cache) const {
  std::vector<onnx::ValueRecord> inputs = inputs_;
  // Pooling needs the mask even if the model does not.
  if (!arrays.contains(kMaskInput) && file.contains(kMaskInput)) {
    inputs.push_back({.name = kMaskInput, .dtype = DType::I64});
    arrays.merge(arraysFor({inputs.back()}, file));
  }
  const NamedTensors seconds = secondMembers(arrays, inputs, file);
  const auto graph = probeGraph(file.path, arrays, tensors, cache);
  checkIndicesAhead(*graph, file.path, arrays, std::identity());
  checkIndicesAhead(*graph, file.path, seconds, pairedName);
  for (const auto& [name, array] : seconds) {
    if (array.rank() > 0) arrays[pairedName(name)] = array;
  }
}

Dataset Task::load(const ArrayFile& file, const StoredTensors& tensors, ProbeCache* cache) const {
  if (!file.advice.empty()) notify(observer_, file.advice);
  NamedTensors arrays = arraysFor(inputs_, file);
  if (const std::string notice = describeDecoderInputs(inputs_, arrays); !notice.empty()) {
    notify(observer_, fmt::format("{}: {}", file.path, notice));
  }
  if (loss_.takesLabels()) addLabels(arrays, file, tensors, cache);
  if (loss_.kind == LossSpec::Kind::Contrastive) addSecondMembers(arrays, file, tensors, cache);
  if (lossGraph_) arrays.merge(lossGraph_->arraysFrom(file));
  Dataset data(file.path, std::move(arrays), ragged_);
  Recipe full = recipe("", {.mode = onnx::Mode::Inference});
  full.addOutputs = [&, addLoss = full.addOutputs](Graph& graph, const Values& values, const Batch& batch) {
    within(file.path, [&] { addLoss(graph, values, batch); });
  };
  const auto nameInFile = [&](const std::string& input) {
    if (lossGraph_) return lossGraph_->nameInFile(input);
    return input == kLabelsInput ? chooseLabels(loss_, labels_, file) : input;
  };
  checkIndicesAhead(*importProbe(model_, tensors, full, probeBatch(data, fixedBatch_), cache), file.path, data.arrays(),
                    nameInFile);
  return data;
}

Objective Task::objective(const Values& values, const Batch& batch, const onnx::ImportSettings& settings) const {
  Graph& graph = values[0].graph();
  if (loss_.kind == LossSpec::Kind::Contrastive) {
    embeddingRecipe(loss_, tensor_, settings).addOutputs(graph, values, batch);
    return lossOfPairs(loss_, graph.outputs[0].value, batch);
  }
  const auto fed = [&](const char* name) {
    return batch.arrays.contains(name) ? input(graph, name, batch.typeOf(name)) : Value();
  };
  const Value output = lossGraph_                ? lossGraph_->lower(values, batch, settings)
                       : isRearrangedActivation_ ? withoutActivation(values[0])
                                                 : values[0];
  return buildLoss(loss_, output, fed(kLabelsInput), fed(kIsRealInput), batch.examples);
}

Recipe Task::recipe(std::string name, onnx::ImportSettings settings) const {
  settings.replicas = replicas_;
  Recipe recipe = loss_.kind == LossSpec::Kind::Contrastive ? embeddingRecipe(loss_, tensor_, settings)
                                                            : Recipe{.settings = settings, .tensors = lossTensors()};
  recipe.name = std::move(name);
  recipe.addOutputs = [this, settings](Graph& graph, const Values& values, const Batch& batch) {
    const auto [sum, count, correct, predictions] = objective(values, batch, settings);
    graph.outputs = {{kLossSumOutput, sum}, {kCountOutput, count}};
    if (settings.mode == onnx::Mode::Training) return;
    if (correct) graph.outputs.push_back({kCorrectOutput, correct});
    if (predictions) graph.outputs.push_back({kPredictionsOutput, predictions});
  };
  return recipe;
}

std::optional<PairComparison> Task::comparison(Session& session, onnx::ImportSettings settings, int64_t parts) const {
  if (loss_.kind != LossSpec::Kind::Contrastive || parts == 1) return std::nullopt;
  settings.replicas = replicas_;
  return PairComparison(session, embeddingRecipe(loss_, tensor_, settings), loss_.temperature);
}

Batcher Task::batcher(bool isCoupled) const {
  // A fixed batch is often of one example. Replicas then do better to take one each than to divide it.
  const bool isPerReplica = onnx::usesCollectives(model_) || (fixedBatch_ && !isCoupled);
  return {.replicas = replicas_, .fixedSize = fixedBatch_, .isPerReplica = isPerReplica && replicas_ > 1};
}

Padding Task::findPadding(const Dataset& data) const {
  if (keepsPadding_) return {};
  if (loss_.kind == LossSpec::Kind::Contrastive) return findPaddingOfPairs(data, inputs_);
  const bool hasClasses = loss_.countsClasses() && !isFloat(data.arrays().at(kLabelsInput).dtype());
  return Padding::find(data, inputs_, hasClasses ? kLabelsInput : "");
}

Padding Task::confirmPadding(Session& session, Padding padding, const Dataset& data,
                             onnx::ImportSettings settings) const {
  if (padding.isEmpty()) return {};
  Recipe probe = recipe(fmt::format("probe {}", static_cast<int>(settings.mode)), settings);
  if (loss_.kind == LossSpec::Kind::Contrastive) {
    // The loss of two pairs can be so near 0 that rounding is all of it.
    probe.addOutputs = embeddingRecipe(loss_, tensor_, settings).addOutputs;
  } else if (!padding.arrays.contains(kLabelsInput) && !lossGraph_) {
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
  const int64_t partSize =
      batcher.capacity().value_or(std::min(ceilDiv(batchSize_, batcher.pipelined ? 1 : parts), data.size()));
  const auto batchOf = [&](int64_t first, int64_t end) {
    const Ints chosen = range(first, end);
    return padding.cut(batcher.batch(data, chosen), padding.lengthFor(chosen));
  };
  const auto outputsOf = [&](int64_t first, int64_t end) {
    std::optional<PairComparison> pairs = comparison(session, evaluation.settings, ceilDiv(end - first, partSize));
    if (!pairs) {
      const Batch batch = batchOf(first, end);
      Executable& executable = session.executable(evaluation, batch);
      return within(data.path(), [&] { return executable(batch.inputs(RandomStream(0), first)); });
    }
    for (int64_t start = first; start < end; start += partSize) {
      const Batch part = batchOf(start, std::min(start + partSize, end));
      within(data.path(), [&] { pairs->embed(part, part.inputs(RandomStream(0), start)); });
    }
    return pairs->compare();
  };
  // A pair's negatives are those of its whole batch.
  const int64_t size = loss_.kind == LossSpec::Kind::Contrastive ? std::min(batchSize_, data.size()) : partSize;
  Totals totals;
  for (int64_t first = 0; first < data.size(); first += size) {
    if (observer_.batch && session.communicator().rank() == 0) observer_.batch();
    const int64_t end = std::min(first + size, data.size());
    totals.add(outputsOf(first, end));
    if (!std::isfinite(totals.lossSum)) {
      reject("{}: the loss is {} on examples {} to {}. Check them, and the model's weights, for infinities and NaN.",
             data.path(), totals.lossSum, first, end - 1);
    }
  }
  return totals;
}

}  // namespace onnxfit
