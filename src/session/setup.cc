#include "session/setup.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "onnx/collectives.h"
#include "onnx/reader.h"
#include "session/feeds.h"
#include "session/job.h"
#include "session/kernel_cost.h"
#include "session/model_split.h"
#include "session/precision.h"
#include "session/provenance.h"
#include "session/ragged_inputs.h"
#include "train/dropout.h"
#include "train/head.h"
#include "train/padding_rows.h"
#include "train/separate.h"

namespace onnxfit {
namespace {

/// Adds the head, and points the loss at it. Returns the names of its weights.
onnx::Names attachHead(onnx::Model& model, TrainOptions& options, const ArrayFile& file, int64_t replicas,
                       const Observer& observer) {
  const HeadSpec spec = HeadSpec::parse(options.head, options.pool);
  if (options.loss.empty()) {
    options.loss = spec.kind == HeadSpec::Kind::Regressor ? "mse" : spec.size == 1 ? "bce" : "cross-entropy";
  }
  const LossSpec loss = LossSpec::parse(options.loss);
  if (loss.kind == LossSpec::Kind::Output) reject("a loss that the graph computes cannot reach a new --head");
  const std::string source = chooseOutput(model, options.model_output);
  requireSupported(model, {source});

  const std::vector<onnx::ValueRecord> inputs = neededInputs(model, {source});
  Dataset data(file.path, arraysFor(inputs, file), raggedInputs(model, {source}));
  const Batch probe = probeBatch(data, fixedBatchSize(inputs));
  const auto typeOf = [&](const std::string& name) {
    const Recipe recipe{.settings = {.mode = onnx::Mode::Inference, .replicas = replicas}, .tensors = {name}};
    return importGraph(model, {}, recipe, probe).outputs[0].value.type();
  };
  Shape labelShape = file.get(chooseLabels(loss, options.labels, file), "the loss (--labels names another)").shape();
  if (!labelShape.empty()) labelShape[0] = probe.examples;
  const HeadContext context{typeOf, std::bind_front(notify, observer), labelShape, options.seed};
  const bool isOutput = std::ranges::count(model.graph.outputNames(), source) > 0;
  options.model_output.clear();
  return addHead(model, spec, source, /*replaceLastLayer=*/isOutput, context);
}

onnx::BatchNormMode batchNormMode(const std::string& name) {
  if (name == "exported") return onnx::BatchNormMode::AsExported;
  if (name == "frozen") return onnx::BatchNormMode::Frozen;
  if (name == "update") return onnx::BatchNormMode::Updated;
  reject("--batch-norm must be exported, frozen or update, not \"{}\"", name);
}

Recomputation recomputation(const std::string& name) {
  if (name == "none") return Recomputation::None;
  if (name == "cheap") return Recomputation::Cheap;
  if (name == "all") return Recomputation::All;
  reject("--recompute must be none, cheap or all, not \"{}\"", name);
}

std::vector<TrainedWeight> trainedWeights(const StoredTensors& tensors, const TrainOptions& options,
                                          const Distribution& distribution) {
  const std::vector<std::string>& noDecay = options.no_decay;
  for (const std::string& glob : noDecay) requireMatch(tensors, "--no-decay", glob);
  std::map<std::string, Ints> paddingRows = findPaddingRows(tensors, options.padding_row);
  std::vector<TrainedWeight> weights;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.role != StoredTensor::Role::Trained || !tensor.isState()) continue;
    const bool decays = std::ranges::none_of(noDecay, [&](const std::string& glob) { return tensor.matches(glob); });
    const TensorType type = stateType(tensor);
    weights.push_back({tensor.name, type, decays, paddingRows[tensor.name],
                       distribution.shards(ShardLevel::Optimizer, type),
                       distribution.shards(ShardLevel::Gradients, type)});
  }
  return weights;
}

}  // namespace

TrainingSetup::TrainingSetup(const TrainOptions& options, const Observer& observer)
    : options_(options), distribution_(options, options), optimizer_(options) {
  if (options.head.empty() && options.pool != TrainOptions().pool) reject("--pool must be used with --head");
  options_.precision = withUsablePrecision(options, observer).precision;
  const int64_t replicas = distribution_.replicas();
  settings_ = {.mode = onnx::Mode::Training, .batchNorm = batchNormMode(options.batch_norm)};
  model_ = onnx::readModel(options.model);
  followAnnotations(model_, distribution_);
  ArrayFile file = ArrayFile::read(options.data);
  const Provenance provenance = Provenance::of(file, options);
  metadata_ = tunedMetadata(model_, provenance, /*hasNewHead=*/!options.head.empty());

  separateMergedParameters(model_);
  const onnx::Names head =
      options.head.empty() ? onnx::Names() : attachHead(model_, options_, file, replicas, observer);
  const Task& task = task_.emplace(model_, options_, replicas, observer);
  if (options.accumulate < 1 || options.accumulate > options.batch_size) {
    reject("--accumulate must be from 1 to the --batch-size, {}", options.batch_size);
  }
  tensors_ = findWeights(model_, {task.lossTensor()});
  selectWeights(tensors_, options, head);
  weights_ = trainedWeights(tensors_, options, distribution_);
  data_ = task.load(std::exchange(file, {}), tensors_);
  if (!options.eval_data.empty()) {
    const ArrayFile heldOut = ArrayFile::read(options.eval_data);
    provenance.requireSameMeaning(Provenance::of(heldOut, options));
    heldOut_ = task.load(heldOut, tensors_);
  }
  trainingModel_ = withDropout(model_, task.lossTensor(), options.dropout, std::bind_front(notify, observer));

  choosePipelineDepth(observer);
  const bool isCoupled = (options.accumulate > 1 || task.fixedBatch()) && couplesExamples();
  batcher_ = task.batcher(isCoupled);
  const LossScope scope = replicas == 1           ? LossScope::OneDevice
                          : batcher_.isPerReplica ? LossScope::OneReplica
                                                  : LossScope::AllReplicas;
  for (const StepPhase phase : {StepPhase::Whole, StepPhase::Accumulate, StepPhase::Finish}) {
    Recipe& recipe = recipes_[static_cast<size_t>(phase)];
    recipe = task.recipe(fmt::format("train {}", static_cast<int>(phase)), settings_);
    recipe.complete = [=, this](Graph& graph) { appendTrainingStep(graph, phase, weights_, optimizer_, scope); };
  }
  apply({options_.accumulate, options.recompute});
  if (isCoupled && batcher_.microBatchBounds(fullBatchSize(), options_.accumulate).size() > 2) {
    notify(
        observer,
        "This model couples the examples of a batch (by batch norm or its own loss). Each micro-batch is computed on "
        "its own, and they are averaged by their number of examples.");
  }
}

void TrainingSetup::choosePipelineDepth(const Observer& observer) {
  // Stages then stand idle for less than a fifth of the step.
  constexpr int64_t kMicroBatchesPerStage = 4;
  if (options_.pipeline == 1 || options_.accumulate > 1 || task_->fixedBatch()) return;
  if (!canMicroBatchFreely()) {
    return notify(observer,
                  "This model couples the examples of a batch, so its stages take the whole batch in turn. Add "
                  "--accumulate N for them to work at once.");
  }
  const int64_t most = std::max<int64_t>(fullBatchSize() / distribution_.replicas(), 1);
  options_.accumulate = std::min(kMicroBatchesPerStage * options_.pipeline, most);
}

bool TrainingSetup::couplesExamples() const {
  if (task_->loss().kind == LossSpec::Kind::Output) return true;
  if (std::ranges::count(tensors_, StoredTensor::Role::Statistic, &StoredTensor::role) == 0) return false;
  Dataset data = data_->share();
  return !importGraph(model_, tensors_, task_->recipe("", settings_), probeBatch(data, task_->fixedBatch()))
              .updates.empty();
}

bool TrainingSetup::canMicroBatchFreely() const {
  return !task_->fixedBatch() && !onnx::usesCollectives(model_) && !couplesExamples();
}

void TrainingSetup::apply(const MemoryChoice& choice) {
  options_.accumulate = choice.accumulate;
  options_.recompute = choice.recompute;
  if (distribution_.mesh.stages > 1) batcher_.pipelined = choice.accumulate;
  for (Recipe& recipe : recipes_) recipe.recomputation = recomputation(choice.recompute);
  for (TrainedWeight& weight : weights_) weight.accumulatedRows = 0;
  if (!batcher_.isPerReplica) planRowLists();
}

void TrainingSetup::divide(const Batch& sample) {
  std::set<std::string> trained;
  std::set<std::string> keptWhole;
  for (const TrainedWeight& weight : weights_) {
    trained.insert(weight.name);
    if (!weight.fixedRows.empty()) keptWhole.insert(weight.name);
  }
  const int64_t parts = std::ssize(batcher_.microBatchBounds(fullBatchSize(), options_.accumulate)) - 1;
  const StageCosts costs{operationsOf, [&](const std::string& state) { return trained.contains(state); }, parts};
  divideModel(compiler(0, options_.threads).survey(task_->recipe("", settings_), sample), costs, keptWhole,
              distribution_);
  for (TrainedWeight& weight : weights_) {
    if (distribution_.layers.splits.contains(weight.name)) weight.splitOver = distribution_.mesh.tensorGroups();
  }
}

void TrainingSetup::chooseLayouts() {
  const std::string& which = options_.layouts;
  if (which != "all" && which != "activations" && which != "none") {
    reject("--layouts must be all, activations or none, not \"{}\"", which);
  }
  layouts_.ofActivations = which != "none";
  Dataset data = data_->share();
  const Batch batch = batcher_.batch(data, range(0, microBatches(fullBatchSize())[0].count));
  const Batch& sample = batch.microBatches.empty() ? batch : batch.microBatches[0];
  if (distribution_.mesh.splitsModel()) divide(sample);

  std::vector<WeightLayouts> chosen(distribution_.mesh.devices);
  std::string text;
  for (int64_t device = 0; device < std::ssize(chosen) && which == "all"; ++device) {
    chosen[device] = compiler(device, options_.threads).chooseLayouts(task_->recipe("", settings_), sample);
    for (const TrainedWeight& weight : weights_) {
      if (weight.fixedRows.empty() || !chosen[device].contains(weight.name)) continue;
      WeightLayout& layout = chosen[device][weight.name];
      if (!layout.isRowMajor()) layout.parts = {{Packing::rowMajor(Box::whole(layout.shape))}};
    }
    text += toString(chosen[device]);
  }
  // Other processors may want other packings, but shards only add up if every rank has the same.
  if (isSameOnAllRanks(text)) layouts_.ofStates = std::move(chosen);
}

Compiler TrainingSetup::compiler(int64_t rank, int threads) const {
  return {trainingModel_, tensors_, options_, threads, distribution_.seenFrom(rank), layouts_};
}

// The micro-batches of a step share a list, so its length must be known before any of them is compiled.
void TrainingSetup::planRowLists() {
  const std::vector<MicroBatch> parts = microBatches(fullBatchSize());
  const auto isRagged = [&](const auto& entry) {
    return entry.second.rank() > 0 && !data_->hasRowPerExample(entry.first);
  };
  if (parts.size() == 1 || std::ranges::any_of(data_->arrays(), isRagged)) return;
  std::vector<TrainedWeight> planned = weights_;
  Recipe probe = task_->recipe("", settings_);
  probe.complete = [&](Graph& graph) { planAccumulatedRows(graph, std::ssize(parts), planned); };
  Dataset data = data_->share();
  NamedTensors shapesFrom;
  compiler(0, options_.threads).compile(probe, batcher_.batch(data, range(0, parts[0].count)), &shapesFrom);
  // If shapes depend on the data, another batch may have more lookups.
  if (shapesFrom.empty()) weights_ = std::move(planned);
}

Batcher TrainingSetup::batcher(int64_t rank) const {
  Batcher batcher = batcher_;
  batcher.replica = distribution_.mesh.positionOf(rank).replica;
  return batcher;
}

std::vector<TrainingSetup::MicroBatch> TrainingSetup::microBatches(int64_t examples) const {
  const Ints bounds = batcher_.pipelined ? Ints{0, examples} : batcher_.microBatchBounds(examples, options_.accumulate);
  const int64_t parts = std::ssize(bounds) - 1;
  std::vector<MicroBatch> batches;
  for (int64_t part = 0; part < parts; ++part) {
    const StepPhase phase = parts == 1          ? StepPhase::Whole
                            : part + 1 == parts ? StepPhase::Finish
                                                : StepPhase::Accumulate;
    batches.push_back({recipes_[static_cast<size_t>(phase)], bounds[part], bounds[part + 1] - bounds[part]});
  }
  return batches;
}

}  // namespace onnxfit
