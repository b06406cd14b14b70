#include "compile/compiler.h"

#include <algorithm>

#include "autodiff/gradients.h"
#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "ir/builder.h"
#include "ir/rewrite.h"
#include "parallel/micro_batches.h"
#include "rows/pack.h"
#include "runtime/executable.h"

namespace onnxfit {
namespace {

using Kind = GraphSpec::Kind;

/// Of the mean loss. A model with a fixed batch size takes several runs, so it gets those of the sum.
void addGradients(Graph& graph, const StepPlan& plan, int64_t rank, const onnx::Names& names, const Batch& batch) {
  Values leaves;
  for (const std::string& name : names) {
    const Value fed = batch.inputOf(graph, name);
    leaves.push_back(
        fed ? fed
            : state(graph, name,
                    {plan.states.at(name).type.dtype, plan.states.specOf(name, rank).layout.storedShape()}));
  }
  const Value sum = graph.outputs.at(0).value;
  const Value count = std::ranges::find(graph.outputs, kCountOutput, &NamedValue::name)->value;
  const Values found = gradients(plan.batching.fixedSize ? sum : sum / select(equal(count, 0.0), 1.0, count), leaves);
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i]) graph.outputs.push_back({GraphSpec::gradientOutput(names[i]), found[i]});
  }
  graph.updates.clear();
}

void complete(Graph& graph, const StepPlan& plan, int64_t rank, const GraphSpec& spec, const Batch& batch) {
  const LossScope scope = plan.mesh().replicas == 1    ? LossScope::OneDevice
                          : plan.batching.isPerReplica ? LossScope::OneReplica
                                                       : LossScope::AllReplicas;
  if (spec.kind == Kind::Step) appendTrainingStep(graph, spec.phase, plan.weights, plan.optimizer, scope);
  if (spec.kind == Kind::Loss && scope == LossScope::OneReplica) sumOutputsOverReplicas(graph);
  if (spec.kind == Kind::Gradients) addGradients(graph, plan, rank, spec.names, batch);
  if (spec.kind == Kind::Frozen)
    std::erase_if(graph.outputs,
                  [](const NamedValue& output) { return !output.name.starts_with(GraphSpec::frozenOutput("")); });
  // Batch norm's statistics move when the examples are trained on.
  if (spec.kind == Kind::Features || spec.kind == Kind::Frozen) graph.updates.clear();
}

Graph compileForward(const VariantPart& part, int64_t examples, PassContext context) {
  if (!part.rows.packs())
    return runPasses(withoutDeadNodes(part.forward->graph()), Phase::Split, Phase::Forward, context);
  context.packRows = [&] { return packRows(part.forward->demand.value(), part.rows, examples); };
  return runPasses({}, Phase::Rows, Phase::Forward, context);
}

Graph compileForward(const Variant& variant, const Batch& batch, const PassContext& context) {
  if (batch.microBatches.empty()) return compileForward(variant[0], batch.examples, context);
  std::list<Graph> distinct;
  std::vector<const Graph*> graphs;
  for (size_t i = 0; i < variant.size(); ++i) {
    if (i == 0 || variant[i] != variant[i - 1])
      distinct.push_back(compileForward(variant[i], batch.microBatches[i].examples, context));
    graphs.push_back(&distinct.back());
  }
  return joinMicroBatches(graphs);
}

}  // namespace

std::unique_ptr<Backend> makeBackend(const TrainOptions& options, int threads) {
  const bool laysOutActivations = options.layouts != "none";
  if (options.device == "cpu") return makeCpuBackend(threads, laysOutActivations);
  return options.device == "cuda" ? makeCudaBackend(laysOutActivations) : makeReferenceBackend();
}

Compiler::Compiler(int64_t rank, const Backend& backend, int threads, std::function<int64_t(int64_t)> greatest)
    : rank_(rank),
      backend_(backend),
      greatest_(std::move(greatest)),
      host_(makeCpuBackend(threads)),
      workspace_(*host_) {}

Routine Compiler::compileForHost(const Graph& graph) {
  const auto executable =
      std::make_shared<Executable>(runPasses(copyOf(graph), Phase::Lower, Phase::Lower, {*host_}), workspace_);
  return [=](const NamedTensors& inputs) { return (*executable)(inputs); };
}

std::shared_ptr<ForwardGraph> Compiler::forwardGraph(const StepPlan& plan, const GraphSpec& spec, const Batch& batch) {
  const auto found =
      std::ranges::find_if(known_, [&](const auto& forward) { return forward->suits(plan, spec, batch); });
  if (found != known_.end()) {
    known_.splice(known_.begin(), known_, found);
  } else {
    known_.push_front(
        std::make_shared<ForwardGraph>(plan, spec, batch, backend_, std::bind_front(&Compiler::compileForHost, this)));
    dropOldest(known_, [](const auto& a, const auto& b) { return a->kind() == b->kind(); });
  }
  return known_.front();
}

Variant Compiler::prepare(const StepPlan& plan, const GraphSpec& spec, Batch& batch) {
  const bool isJoined = !batch.microBatches.empty();
  const std::span<const Batch> parts = isJoined ? std::span(batch.microBatches) : std::span(&batch, 1);
  Variant variant;
  std::vector<Census> censuses(parts.size());
  // The micro-batches of a pipeline have one layout, or every mixture of sizes would be another graph.
  std::map<const ForwardGraph*, Ints> tallies;
  for (size_t i = 0; i < parts.size(); ++i) {
    ForwardGraph& forward = *variant.emplace_back(VariantPart{forwardGraph(plan, spec, parts[i])}).forward;
    if (!forward.census) continue;
    Ints tally =
        tallyRows(forward.demand.value(), censuses[i] = forward.takeCensus(parts[i]), forward.groupsOf(parts[i]));
    if (plan.batching.isPerReplica && spec.kind != Kind::Tensors)
      std::ranges::transform(tally, tally.begin(), greatest_);
    Ints& most = tallies.try_emplace(&forward, tally).first->second;
    std::ranges::transform(most, tally, most.begin(), std::ranges::max);
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    const ForwardGraph& forward = *variant[i].forward;
    if (!forward.census) continue;
    const Ints groups = forward.groupsOf(parts[i]);
    variant[i].rows = {forward.demand.value(), tallies.at(&forward), std::ssize(groups) - 1, parts[0].alike};
    for (const auto& [name, list] : indexRows(forward.demand.value(), variant[i].rows, censuses[i], groups))
      batch.arrays[isJoined ? inMicroBatch(static_cast<int64_t>(i), name) : name] = list;
  }
  return variant;
}

Graph Compiler::compile(const StepPlan& plan, const GraphSpec& spec, const Batch& batch, const Variant& variant,
                        const std::function<void(Graph&)>& instead) const {
  const StateTable& states = plan.states;
  const Mesh::Position position = plan.mesh().positionOf(rank_);
  const PassContext context{
      .backend = backend_,
      .distribution = &states.distribution(),
      .position = position,
      .layouts = &states.layouts()[position.device],
      .differentiate = [&](Graph& graph) { instead ? instead(graph) : complete(graph, plan, rank_, spec, batch); },
      .recomputation = Recomputation(spec.kind == Kind::Step ? choiceIndex("recompute", plan.options.recompute) : 0),
      .placeLeaf =
          [&](Op leaf, const std::string& name, const TensorType&) {
            return leaf == Op::State ? states.at(name).placement : batch.placementOf(name);
          },
      .homeOf = std::bind_front(&StateTable::stageOf, &states),
      .factors = Factors(choiceIndex("precision", plan.options.precision))};
  return runPasses(compileForward(variant, batch, context), Phase::Backward, Phase::Lower, context);
}

}  // namespace onnxfit
