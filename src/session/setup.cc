#include "session/setup.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "model/dropout.h"
#include "model/head.h"
#include "model/padding_rows.h"
#include "model/separate.h"
#include "onnx/collectives.h"
#include "onnx/reader.h"
#include "session/feeds.h"
#include "session/job.h"
#include "session/kernel_cost.h"
#include "session/model_split.h"
#include "session/precision.h"
#include "session/provenance.h"
#include "session/ragged_inputs.h"
#include "session/standings.h"
#include "train/schedule.h"

namespace onnxfit {
namespace {

/// Makes the loss read a new head, and default to what suits it.
void pointLossAt(const HeadSpec& spec, TrainOptions& options) {
  if (options.loss.empty()) {
    options.loss = spec.kind == HeadSpec::Kind::Regressor ? "mse" : spec.size == 1 ? "bce" : "cross-entropy";
  }
  if (LossSpec::parse(options).kind == LossSpec::Kind::Output) {
    reject("a loss that the graph computes cannot reach a new --head");
  }
  options.model_output.clear();
}

}  // namespace

std::pair<SavedHead, onnx::Names> attachHead(onnx::Model& model, TrainOptions& options, const ArrayFile& file,
                                             int64_t replicas, const Observer& observer) {
  const HeadSpec spec = HeadSpec::parse(options.head, options.pool);
  const std::string source = chooseOutput(model, options.model_output);
  pointLossAt(spec, options);
  requireSupported(model, {source});

  const std::vector<onnx::ValueRecord> inputs = neededInputs(model, {source});
  Dataset data(file.path, arraysFor(inputs, file), raggedInputs(model, {source}));
  const Batch probe = probeBatch(data, fixedBatchSize(inputs));
  SavedHead saved{options.head, options.pool, source};
  const auto typeOf = [&](const std::string& name) {
    const Recipe recipe{.settings = {.mode = onnx::Mode::Inference, .replicas = replicas}, .tensors = {name}};
    return saved.features = importGraph(model, frozenWeights(model, {name}), recipe, probe).outputs[0].value.type();
  };
  const LossSpec loss = LossSpec::parse(options);
  const std::string labels = chooseLabels(loss, options.labels, file);
  if (loss.takesLabels() || (loss.isUsersOwn() && file.contains(labels))) {
    saved.labelShape = file.get(labels, "the loss (--labels names another)").shape();
  }
  if (!saved.labelShape.empty()) saved.labelShape[0] = probe.examples;
  const HeadContext context{typeOf, std::bind_front(notify, observer), saved.labelShape, options.seed};
  const bool isOutput = std::ranges::count(model.graph.outputNames(), source) > 0;
  onnx::Names names = addHead(model, spec, source, /*replaceLastLayer=*/isOutput, context);
  return {std::move(saved), std::move(names)};
}

namespace {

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
  const std::map<std::string, double> rateFactors = findRateFactors(tensors, options);
  std::vector<TrainedWeight> weights;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.role != StoredTensor::Role::Trained || !tensor.isState()) continue;
    const bool decays = std::ranges::none_of(noDecay, [&](const std::string& glob) { return tensor.matches(glob); });
    const TensorType type = stateType(tensor);
    weights.push_back({tensor.name, type, decays, paddingRows[tensor.name],
                       distribution.shards(ShardLevel::Optimizer, type),
                       distribution.shards(ShardLevel::Gradients, type)});
    if (rateFactors.contains(tensor.name)) weights.back().rateFactor = rateFactors.at(tensor.name);
  }
  return weights;
}

}  // namespace

TrainingSetup::TrainingSetup(const TrainOptions& options, const Observer& observer, const RunSources* sources)
    : options_(options), distribution_(options, options), optimizer_(options) {
  if (options.head.empty() && options.loss != "contrastive" && options.pool != TrainOptions().pool) {
    reject("--pool must be used with --head or --loss contrastive");
  }
  options_.precision = withUsablePrecision(options, observer).precision;
  const int64_t replicas = distribution_.replicas();
  settings_ = {.mode = onnx::Mode::Training, .batchNorm = batchNormMode(options.batch_norm)};
  model_ = sources != nullptr ? sources->model : onnx::readModel(options.model);
  followAnnotations(model_, distribution_);
  ArrayFile file = sources != nullptr ? sources->data : ArrayFile::read(options.data);
  shapesVary_ = sources != nullptr && sources->shapesVary;
  const Provenance provenance = Provenance::of(file, options);
  metadata_ = tunedMetadata(model_, provenance, /*hasNewHead=*/!options.head.empty());

  separateMergedParameters(model_);
  const onnx::Names added = prepareModel(file, observer);
  const Task& task = *task_;
  checkEvaluationOptions(options_, task.loss());
  if (options.accumulate < 1 || options.accumulate > options.batch_size) {
    reject("--accumulate must be from 1 to the --batch-size, {}", options.batch_size);
  }
  tensors_ = findWeights(model_, task.lossTensors());
  selectWeights(tensors_, options, added, /*freezesModel=*/adaptation_.has_value());
  weights_ = trainedWeights(tensors_, options, distribution_);
  data_ = task.load(std::exchange(file, {}), tensors_);
  if (!options.eval_data.empty()) {
    const ArrayFile heldOut = sources && sources->heldOut ? *sources->heldOut : ArrayFile::read(options.eval_data);
    provenance.requireSameMeaning(Provenance::of(heldOut, options));
    heldOut_ = task.load(heldOut, tensors_);
  }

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

// A contrastive loss needs every micro-batch's embeddings before any gradient, so its stages take turns.
bool TrainingSetup::overlapsMicroBatches() const {
  return distribution_.mesh.stages > 1 && task_->loss().kind != LossSpec::Kind::Contrastive;
}

void TrainingSetup::choosePipelineDepth(const Observer& observer) {
  // Stages then stand idle for less than a fifth of the step.
  constexpr int64_t kMicroBatchesPerStage = 4;
  if (options_.pipeline == 1 || !overlapsMicroBatches() || options_.accumulate > 1 || task_->fixedBatch()) return;
  if (!canMicroBatchFreely()) {
    return notify(observer,
                  "This model couples the examples of a batch, so its stages take the whole batch in turn. Add "
                  "--accumulate N for them to work at once.");
  }
  const int64_t most = std::max<int64_t>(fullBatchSize() / distribution_.replicas(), 1);
  options_.accumulate = std::min(kMicroBatchesPerStage * options_.pipeline, most);
}

onnx::Names TrainingSetup::prepareModel(const ArrayFile& file, const Observer& observer) {
  Adaptation::checkOptions(options_);
  std::optional<Adapter> adapter;
  if (!options_.adapter.empty()) adapter = readAdapterFor(model_, options_.adapter);
  std::optional<SavedHead> head = adapter ? adapter->head : std::nullopt;
  onnx::Names added;
  if (head) {
    if (!options_.head.empty()) reject("{} brings its own head, {}. Leave out --head.", options_.adapter, head->head);
    pointLossAt(HeadSpec::parse(head->head, head->pool), options_);
    added = addSavedHead(model_, *head, options_.seed, observer);
  } else if (!options_.head.empty()) {
    std::tie(head, added) = attachHead(model_, options_, file, distribution_.replicas(), observer);
  }
  const Task& task = task_.emplace(model_, options_, distribution_.replicas(), observer);
  // Before LoRA, whose branches would hide the places for dropout.
  trainingModel_ = withDropout(model_, task.lossTensor(), options_.dropout, std::bind_front(notify, observer));

  if (adapter) {
    adapter->head = head;
    adaptation_.emplace(model_, *std::move(adapter), options_.adapter);
  } else if (options_.lora) {
    adaptation_.emplace(model_, task.lossTensors(), options_, head, added);
  }
  if (!adaptation_) return added;
  notify(observer, adaptation_->describe());
  adaptation_->applyTo(model_);
  adaptation_->applyTo(trainingModel_);
  std::ranges::move(adaptation_->tensorNames(), back_inserter(added));
  return added;
}

bool TrainingSetup::couplesExamples() const {
  if (task_->loss().isUsersOwn()) return true;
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
  if (overlapsMicroBatches()) batcher_.pipelined = choice.accumulate;
  for (Recipe& recipe : recipes_) recipe.recomputation = recomputation(choice.recompute);
  for (TrainedWeight& weight : weights_) weight.accumulatedRows = 0;
  if (!batcher_.isPerReplica && !shapesVary_) planRowLists();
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
    weight.stage = distribution_.stages.homeOf(weight.name);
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
