#include "session/setup.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "onnx/collectives.h"
#include "onnx/reader.h"
#include "session/feeds.h"
#include "session/job.h"
#include "session/ragged_inputs.h"
#include "train/dropout.h"
#include "train/head.h"
#include "train/padding_rows.h"
#include "train/separate.h"

namespace onnxfit {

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

TrainingSetup::TrainingSetup(const TrainOptions& options, const Observer& observer, const RunSources* sources)
    : options_(options), distribution_(options, options), optimizer_(options) {
  if (options.head.empty() && options.pool != TrainOptions().pool) reject("--pool must be used with --head");
  const int64_t replicas = distribution_.replicas();
  settings_ = {.mode = onnx::Mode::Training, .batchNorm = batchNormMode(options.batch_norm)};
  model_ = sources != nullptr ? sources->model : onnx::readModel(options.model);
  ArrayFile file = sources != nullptr ? sources->data : ArrayFile::read(options.data);
  shapesVary_ = sources != nullptr && sources->shapesVary;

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
  if (sources != nullptr && sources->heldOut) heldOut_ = task.load(*sources->heldOut, tensors_);
  if (!heldOut_ && !options.eval_data.empty()) heldOut_ = task.load(ArrayFile::read(options.eval_data), tensors_);
  trainingModel_ = withDropout(model_, task.lossTensor(), options.dropout, std::bind_front(notify, observer));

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
  apply({options.accumulate, options.recompute});
  if (isCoupled && microBatches(fullBatchSize()).size() > 1) {
    notify(
        observer,
        "This model couples the examples of a batch (by batch norm or its own loss). Each micro-batch is computed on "
        "its own, and they are averaged by their number of examples.");
  }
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
  for (Recipe& recipe : recipes_) recipe.recomputation = recomputation(choice.recompute);
  for (TrainedWeight& weight : weights_) weight.accumulatedRows = 0;
  if (!batcher_.isPerReplica && !shapesVary_) planRowLists();
}

void TrainingSetup::chooseLayouts() {
  const std::string& which = options_.layouts;
  if (which != "all" && which != "activations" && which != "none") {
    reject("--layouts must be all, activations or none, not \"{}\"", which);
  }
  layouts_.ofActivations = which != "none";
  WeightLayouts chosen;
  if (which == "all") {
    Dataset data = data_->share();
    const Batch batch = batcher_.batch(data, range(0, microBatches(fullBatchSize())[0].count));
    chosen = compiler(0, options_.threads).chooseLayouts(task_->recipe("", settings_), batch);
  }
  // Other processors may want other packings, but shards only add up if every rank has the same.
  if (!isSameOnAllRanks(toString(chosen))) return;
  for (TrainedWeight& weight : weights_) {
    if (!chosen.contains(weight.name)) continue;
    WeightLayout& layout = chosen[weight.name];
    if (!weight.fixedRows.empty() && !layout.isRowMajor())
      layout.parts = {{Packing::rowMajor(Box::whole(layout.shape))}};
    weight.type.shape = layout.storedShape();
    for (const std::string& name : optimizer_.stateNames(weight.name)) chosen[name] = layout;
  }
  layouts_.ofStates = std::move(chosen);
}

Compiler TrainingSetup::compiler(int64_t replica, int threads) const {
  return {trainingModel_, tensors_, options_, threads, distribution_.seenFrom(replica), layouts_};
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

Batcher TrainingSetup::batcher(int64_t replica) const {
  Batcher batcher = batcher_;
  batcher.replica = replica;
  return batcher;
}

std::vector<TrainingSetup::MicroBatch> TrainingSetup::microBatches(int64_t examples) const {
  const std::optional<int64_t> capacity = batcher_.capacity();
  const int64_t parts = capacity ? ceilDiv(examples, *capacity) : std::min(options_.accumulate, examples);
  const auto startOf = [&](int64_t part) {
    return capacity ? std::min(part * *capacity, examples) : ceilDiv(examples * part, parts);
  };
  std::vector<MicroBatch> batches;
  for (int64_t part = 0; part < parts; ++part) {
    const StepPhase phase = parts == 1          ? StepPhase::Whole
                            : part + 1 == parts ? StepPhase::Finish
                                                : StepPhase::Accumulate;
    batches.push_back({recipes_[static_cast<size_t>(phase)], startOf(part), startOf(part + 1) - startOf(part)});
  }
  return batches;
}

}  // namespace onnxfit
