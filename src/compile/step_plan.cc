#include "compile/step_plan.h"

#include <algorithm>

#include "autodiff/gradients.h"
#include "base/notice.h"
#include "comm/job.h"
#include "compile/compiler.h"
#include "compile/kernel_cost.h"
#include "compile/model_split.h"
#include "ir/rewrite.h"
#include "model/padding_rows.h"
#include "onnx/collectives.h"
#include "train/schedule.h"

namespace onnxfit {
namespace {

using Role = StoredTensor::Role;

std::vector<TrainedWeight> trainedWeights(const StoredTensors& tensors, const TrainOptions& options,
                                          const Distribution& distribution) {
  const std::vector<std::string>& noDecay = options.no_decay;
  for (const std::string& glob : noDecay) requireMatch(tensors, "--no-decay", glob);
  NamedTensors padding = findPadding(tensors, options.padding_row);
  const std::map<std::string, double> rateFactors = findRateFactors(tensors, options);
  std::vector<TrainedWeight> weights;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.role != Role::Trained || !tensor.isState()) continue;
    const bool decays = !tensor.matchesAny(noDecay);
    const TensorType type = stateType(tensor);
    weights.push_back({tensor.name, type, decays, padding[tensor.name], tensor.isPruned,
                       distribution.shards(ShardLevel::Optimizer, type),
                       distribution.shards(ShardLevel::Gradients, type)});
    if (rateFactors.contains(tensor.name)) weights.back().rateFactor = rateFactors.at(tensor.name);
  }
  for (TrainedWeight& weight : weights) {
    if (distribution.layers.splits.contains(weight.name)) weight.splitOver = distribution.mesh.tensorGroups();
    weight.stage = distribution.stages.homeOf(weight.name);
  }
  return weights;
}

BatchRules batchRulesFor(const StepPlan& plan, bool isCoupled) {
  const Objective& objective = *plan.module->objective;
  const std::optional<int64_t> fixedSize = objective.inputs().fixedBatch;
  // A fixed batch is often of one example. Replicas then do better to take one each than to divide it.
  const bool isPerReplica = onnx::usesCollectives(plan.module->model) || (fixedSize && !isCoupled);
  // A loss on features needs every micro-batch's before any gradient, so its stages take turns.
  const bool isPipelined = plan.mesh().stages > 1 && objective.coupling() != Objective::Coupling::Features;
  return {plan.mesh().replicas, plan.options.accumulate,          fixedSize, isPerReplica && plan.mesh().replicas > 1,
          isPipelined,          plan.module->carry != Carry::None};
}

void choosePipelineDepth(StepPlan& plan, const Dataset& data, const Observer& observer) {
  // Stages then stand idle for less than a fifth of the step.
  constexpr int64_t kMicroBatchesPerStage = 4;
  TrainOptions& options = plan.options;
  if (options.pipeline == 1 || !plan.batching.isPipelined || options.accumulate > 1 || plan.batching.fixedSize) return;
  if (!plan.canMicroBatchFreely(data)) {
    return notify(observer,
                  "This model couples the examples of a batch, so its stages take the whole batch in turn. Add "
                  "--accumulate N for them to work at once.");
  }
  const int64_t most = std::max<int64_t>(plan.stepSize(data) / plan.mesh().replicas, 1);
  plan.batching.microBatches = options.accumulate = std::min(kMicroBatchesPerStage * options.pipeline, most);
}

/// A full step's first micro-batch.
Batch surveyBatch(const StepPlan& plan, const Dataset& data) {
  const Selection step = Selection::of(data, range(0, plan.stepSize(data)));
  return Batcher(plan.batching).microBatch(step, plan.batching.microBatchesOf(step.size())[0]);
}

/// One import of its loss serves all the decisions.
Imported survey(const StepPlan& plan, const Dataset& data) {
  return plan.module->importLoss(onnx::Mode::Training, surveyBatch(plan, data));
}

double bytesOfValues(const Graph& graph) {
  double bytes = 0;
  for (const Node* node : graph.nodes()) {
    for (const TensorType& type : isView(node->op) ? Types() : node->types) bytes += static_cast<double>(type.bytes());
  }
  return bytes;
}

void divide(const StepPlan& plan, const Graph& loss, int64_t microBatches, const Backend& backend,
            Distribution& distribution) {
  std::set<std::string> keptWhole;
  for (const TrainedWeight& weight : plan.weights) {
    if (weight.isFixed.size() > 0) keptWhole.insert(weight.name);
  }
  const auto trains = [&](const std::string& state) { return plan.states.at(state).kind == StateKind::TrainedWeight; };
  divideModel(runPasses(copyOf(loss), Phase::Reveal, Phase::Reveal, {backend, &distribution}),
              {operationsOf, trains, microBatches}, keptWhole, distribution);
}

/// For one device's weights, judging by the loss and its backward pass.
WeightLayouts layoutsFor(const StepPlan& plan, const Graph& loss, const PassContext& context) {
  Graph graph = runPasses(copyOf(loss), Phase::Reveal, Phase::Forward, context);
  std::set<std::string> weights;
  Values trained;
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::State) continue;
    const std::string& name = node->attributes.text("name");
    // A narrow weight is read as it lies in the file.
    if (plan.states.at(name).kind <= StateKind::FrozenWeight && byteSize(node->types[0].dtype) > 2)
      weights.insert(name);
    if (plan.states.at(name).kind == StateKind::TrainedWeight) trained.push_back(node->result());
  }
  gradients(graph.outputs.at(0).value, trained);
  return chooseLayouts(graph, weights, context.backend.layoutRules().creator);
}

std::vector<WeightLayouts> layoutsFor(const StepPlan& plan, const Graph& loss, const Backend& backend,
                                      const Distribution& distribution) {
  std::vector<WeightLayouts> chosen(distribution.mesh.devices);
  std::string text;
  for (int64_t device = 0; device < std::ssize(chosen) && plan.options.layouts == "all"; ++device) {
    chosen[device] = layoutsFor(plan, loss, {backend, &distribution, {.device = device}});
    for (const TrainedWeight& weight : plan.weights) {
      if (weight.isFixed.size() == 0 || !chosen[device].contains(weight.name)) continue;
      WeightLayout& layout = chosen[device][weight.name];
      if (!layout.isRowMajor()) layout.parts = {{Packing::rowMajor(Box::whole(layout.shape))}};
    }
    text += toString(chosen[device]);
  }
  // Other processors may want other packings, but shards only add up if every rank has the same.
  return isSameOnAllRanks(text) ? chosen : std::vector<WeightLayouts>();
}

/// The micro-batches of a step share a table's list of rows, so its length must be known before any is compiled.
void planRowLists(StepPlan& plan, const Dataset& data, std::optional<Imported> loss) {
  const int64_t runs = std::ssize(plan.batching.runsOf(plan.stepSize(data)));
  const auto isRagged = [&](const auto& entry) {
    return !data.isShared(entry.first) && !data.hasRowPerExample(entry.first);
  };
  for (TrainedWeight& weight : plan.weights) weight.accumulatedRows = 0;
  if (runs == 1 || plan.shapesVary || plan.batching.isPerReplica || std::ranges::any_of(data.arrays(), isRagged))
    return;
  if (!loss) loss = survey(plan, data);
  // If shapes depend on the data, another batch may have more lookups.
  if (!loss->knownInputs.empty()) return;
  Graph forward = runPasses(std::move(loss->graph), Phase::Reveal, Phase::Forward,
                            {*makeBackend(plan.options, plan.options.threads)});
  planAccumulatedRows(forward, runs, plan.weights);
}

Distribution distributionOf(const Module& module, const TrainOptions& options) {
  Distribution distribution(options);
  followAnnotations(module.model, distribution);
  // Only a loss shows how to divide a model.
  if (module.use != Use::Train) distribution.mesh = {.replicas = distribution.mesh.replicas};
  return distribution;
}

}  // namespace

StepPlan::StepPlan(std::shared_ptr<const Module> made, const TrainOptions& given)
    : module(std::move(made)),
      options(module->withImplied(given)),
      optimizer(options),
      states(*module, optimizer, distributionOf(*module, options)) {
  if (options.device != "cpu" && (options.page_weights || !options.offload.empty()))
    reject("--offload and --page-weights must be used with --device cpu");
  if (!module->objective) return;
  const Objective::Coupling coupling = module->objective->coupling();
  if (coupling == Objective::Coupling::Features && options.batch_size < 2) {
    reject("--loss {} needs a --batch-size of 2 or more: it compares each example with the others", options.loss);
  }
  batching = batchRulesFor(*this, coupling == Objective::Coupling::Unknown || module->carry != Carry::None);
}

int64_t StepPlan::trainedParameters() const {
  int64_t count = 0;
  for (const TrainedWeight& weight : weights) count += weight.type.size();
  return count;
}

bool StepPlan::canMicroBatchFreely(const Dataset& data) const {
  return !batching.fixedSize && !onnx::usesCollectives(module->model) && !module->couplesExamples(data);
}

// Floats are otherwise copied, since huge pages and cache lines make their products faster.
bool StepPlan::readsInPlace(const StoredTensor& tensor, int64_t rank) const {
  constexpr int64_t kSmallestInPlace = 16 << 10;
  const Tensor& value = tensor.value;
  const int64_t width = byteSize(value.dtype());
  if (options.device != "cpu" || tensor.role != Role::Frozen || stateType(tensor) != value.type() ||
      value.type().bytes() < kSmallestInPlace || (!tensor.isQuantised && width > 2 && !options.page_weights))
    return false;
  const ShardSpec held = states.specOf(tensor.name, rank);
  return held.isHeld && held.isStretch() && !held.isShard && module->isMapped(value) &&
         reinterpret_cast<uintptr_t>(value.data()) % width == 0;
}

bool StepPlan::offloads(const std::string& state) const {
  if (options.offload.empty()) return false;
  const StateKind kind = states.at(state).kind;
  return kind == StateKind::Moment || kind == StateKind::BestWeight ||
         (kind == StateKind::FrozenWeight && options.page_weights);
}

bool StepPlan::keepsPacked(const std::string& state) const {
  return packsFrozenWeights && states.contains(state) && states.at(state).kind == StateKind::FrozenWeight;
}

bool StepPlan::compilesAlike(const StepPlan& other) const {
  const auto keyOf = [](const StepPlan& plan) {
    Settings key = settingsOf(plan.options, Scope::Step);
    if (plan.optimizer.compilesRate()) key["rate"] = fmt::format("{}", plan.options.lr);
    for (const TrainedWeight& weight : plan.weights)
      key["weights"] += fmt::format("{} {},", weight.accumulatedRows, weight.stage);
    for (const WeightLayouts& layouts : plan.states.layouts()) key["layouts"] += toString(layouts);
    return key;
  };
  const Distribution& ours = states.distribution();
  const Distribution& theirs = other.states.distribution();
  return module == other.module && ours.layers.splits == theirs.layers.splits &&
         ours.stages.homes == theirs.stages.homes && keyOf(*this) == keyOf(other);
}

StepPlan StepPlan::with(const MemoryChoice& choice, const Dataset& data) const {
  StepPlan plan = *this;
  plan.batching.microBatches = plan.options.accumulate = choice.accumulate;
  plan.options.recompute = choice.recompute;
  plan.options.page_weights = choice.pagesWeights;
  plan.options.offload = choice.offload;
  if (choice.accumulate != options.accumulate) planRowLists(plan, data, std::nullopt);
  return plan;
}

bool balanceReplicas(StepPlan& plan, const Dataset& data) {
  // Fillers are only free where nearly all the work is on packed rows.
  constexpr double kLeastPackedShare = 0.9;
  const Objective& objective = *plan.module->objective;
  const MaskArray mask = objective.maskIn(data);
  if (plan.mesh().replicas == 1 || mask.name.empty() || plan.batching.fixedSize || plan.batching.isPerReplica ||
      objective.coupling() != Objective::Coupling::None || objective.facts().isIndependent != Answer::Yes ||
      plan.module->couplesExamples(data))
    return false;
  const auto [fewest, most] = std::ranges::minmax(mask.countTokens(data, range(0, plan.stepSize(data))));
  if (4 * fewest >= 3 * most) return false;
  const std::unique_ptr<Backend> backend = makeBackend(plan.options, plan.options.threads);
  const GraphSpec spec{GraphSpec::Kind::Loss,
                       plan.module->use == Use::Train ? onnx::Mode::Training : onnx::Mode::Inference};
  const ForwardGraph forward(plan, spec, surveyBatch(plan, data), *backend, {});
  if (!forward.demand || forward.demand->packedShare < kLeastPackedShare || !forward.demand->isExampleMajor)
    return false;
  plan.batching.balancesBy = mask;
  return true;
}

StepPlan planTraining(const std::shared_ptr<const Module>& module, const TrainOptions& options, const Dataset& data,
                      bool shapesVary, const StepPlan* earlier, const Observer& observer) {
  if (options.accumulate > options.batch_size)
    reject("--accumulate must be from 1 to the --batch-size, {}", options.batch_size);
  StepPlan plan(module, options);
  plan.shapesVary = shapesVary;
  Distribution distribution = plan.states.distribution();
  plan.weights = trainedWeights(module->tensors, plan.options, distribution);
  const bool isCoupled = (options.accumulate > 1 || plan.batching.fixedSize) && module->couplesExamples(data);
  plan.batching = batchRulesFor(plan, isCoupled);
  choosePipelineDepth(plan, data, observer);
  const int64_t microBatches = std::ssize(plan.batching.microBatchesOf(plan.stepSize(data)));
  if (isCoupled && microBatches > 1 && module->carry == Carry::None) {
    warn(observer,
         "This model couples the examples of a batch (in its graph, by batch norm or by its own loss). Each "
         "micro-batch is computed on its own, and they are averaged by their number of examples.");
  }

  std::optional<Imported> loss;
  std::vector<WeightLayouts> layouts;
  if (earlier != nullptr && earlier->module == module) {
    distribution.layers = earlier->states.distribution().layers;
    distribution.stages = earlier->states.distribution().stages;
    layouts = earlier->states.layouts();
  } else {
    const std::unique_ptr<Backend> backend = makeBackend(options, options.threads);
    loss = survey(plan, data);
    plan.forwardBytes = bytesOfValues(loss->graph);
    if (distribution.mesh.splitsModel()) divide(plan, loss->graph, microBatches, *backend, distribution);
    layouts = layoutsFor(plan, loss->graph, *backend, distribution);
  }
  plan.frozenPart = loss ? findFrozenPart(plan, *loss, surveyBatch(plan, data).examples) : earlier->frozenPart;
  plan.weights = trainedWeights(module->tensors, plan.options, distribution);
  plan.states = {*module, plan.optimizer, std::move(distribution), std::move(layouts)};
  if (balanceReplicas(plan, data)) loss.reset();
  planRowLists(plan, data, std::move(loss));
  return plan;
}

}  // namespace onnxfit
