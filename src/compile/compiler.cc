#include "compile/compiler.h"

#include <algorithm>
#include <list>

#include "autodiff/gradients.h"
#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "ir/builder.h"
#include "ir/rewrite.h"
#include "parallel/micro_batches.h"

namespace onnxfit {
namespace {

using Kind = GraphSpec::Kind;

Imported importComparison(const Objective& objective, const Batch& batch) {
  Imported result;
  const Value features = batch.inputOf(result.graph, kFeatures);
  result.graph.setOrigin("the loss");
  const auto [losses, terms] = objective.compare(features);
  result.graph.outputs = terms.outputs(/*withAccuracy=*/true);
  result.graph.outputs.insert(result.graph.outputs.end(),
                              {{kExampleLosses, losses}, {kFeatureGradients, gradients(terms.sum, {features})[0]}});
  return result;
}

/// Its value is that of the examples' losses, and its gradient that of the whole batch's loss.
LossTerms shareOfLoss(Value features, const Batch& batch) {
  const auto fed = [&](const char* name) { return batch.inputOf(features.graph(), name); };
  const Value losses = total(fed(kExampleLosses));
  const Value sum = total((features - fed(kFeatures)) * fed(kFeatureGradients)) + losses;
  return {sum, full(features.graph(), {features.dtype(), {}}, static_cast<double>(features.dim(0)))};
}

Imported importGraph(const Module& module, const GraphSpec& spec, const Batch& batch) {
  if (spec.kind == Kind::Tensors) {
    Imported result = module.import(spec.names, spec.mode, batch, /*forLoss=*/false);
    for (size_t i = 0; i < spec.names.size(); ++i) result.graph.outputs.push_back({spec.names[i], result.values[i]});
    return result;
  }
  const Objective& objective = *module.objective;
  if (spec.kind == Kind::Comparison) return importComparison(objective, batch);
  // The loss of a probe's few examples can be so near 0 that rounding is all of it.
  const bool probesFeatures = spec.kind == Kind::PaddingProbe && objective.coupling() == Objective::Coupling::Features;
  const bool isShare = batch.arrays.contains(kFeatureGradients);
  if (spec.kind == Kind::Features || probesFeatures || isShare) {
    Imported result = module.import(objective.tensors(), spec.mode, batch, /*forLoss=*/true);
    const Value features = objective.features(result.values, batch);
    result.graph.outputs =
        isShare ? shareOfLoss(features, batch).outputs(false) : std::vector<NamedValue>{{kFeatures, features}};
    return result;
  }
  Imported result = module.importLoss(spec.mode, batch);
  if (spec.kind == Kind::PaddingProbe && !spec.names.empty())
    result.graph.outputs.push_back({"onnxfit::prediction", result.values[0]});
  return result;
}

Compiled compileForward(const Module& module, const GraphSpec& spec, const Batch& batch, const PassContext& context) {
  if (batch.microBatches.empty()) {
    Imported imported = importGraph(module, spec, batch);
    return {runPasses(std::move(imported.graph), firstPhaseOn(context.mesh()), Phase::Forward, context),
            imported.knownInputs};
  }
  std::list<Compiled> distinct;
  std::vector<const Graph*> graphs;
  NamedTensors known;
  for (int64_t i = 0; i < std::ssize(batch.microBatches); ++i) {
    const Batch& part = batch.microBatches[i];
    if (i == 0 || !known.empty() || !part.hasTypesOf(batch.microBatches[i - 1])) {
      distinct.push_back(compileForward(module, spec, part, context));
    }
    graphs.push_back(&distinct.back().graph);
    for (const auto& [name, value] : distinct.back().knownInputs) known[inMicroBatch(i, name)] = value;
  }
  return {joinMicroBatches(graphs), known};
}

/// Makes a graph a function of its batch alone, with all its effects among its outputs.
void makeRepeatable(Graph& graph) {
  constexpr double kLargestDraw = 1 - 0x1p-24;  // No dropout drops this one.
  graph = rewrite(graph, [](const Node& node) {
    return node.op == Op::Random ? Values{fullLike(node.result(), kLargestDraw)} : Values();
  });
  std::ranges::move(graph.updates, back_inserter(graph.outputs));
  graph.updates.clear();
}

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
  if (spec.kind == Kind::PaddingProbe) makeRepeatable(graph);
  // Batch norm's statistics move when the examples are trained on.
  if (spec.kind == Kind::Features) graph.updates.clear();
}

}  // namespace

GraphSpec GraphSpec::ofStep(size_t run, size_t runs) {
  return {.kind = Kind::Step,
          .phase = runs == 1         ? StepPhase::Whole
                   : run + 1 == runs ? StepPhase::Finish
                                     : StepPhase::Accumulate};
}

std::unique_ptr<Backend> makeBackend(const TrainOptions& options, int threads) {
  const bool laysOutActivations = options.layouts != "none";
  if (options.device == "cpu") return makeCpuBackend(threads, laysOutActivations);
  return options.device == "cuda" ? makeCudaBackend(laysOutActivations) : makeReferenceBackend();
}

Compiled compile(const StepPlan& plan, int64_t rank, const Backend& backend, const GraphSpec& spec, const Batch& batch,
                 const std::function<void(Graph&)>& instead) {
  const StateTable& states = plan.states;
  const Mesh::Position position = plan.mesh().positionOf(rank);
  const PassContext context{
      .backend = backend,
      .distribution = &states.distribution(),
      .position = position,
      .layouts = &states.layouts()[position.device],
      .differentiate = [&](Graph& graph) { instead ? instead(graph) : complete(graph, plan, rank, spec, batch); },
      .recomputation = Recomputation(spec.kind == Kind::Step ? choiceIndex("recompute", plan.options.recompute) : 0),
      .placeLeaf =
          [&](Op leaf, const std::string& name, const TensorType&) {
            return leaf == Op::State ? states.at(name).placement : batch.placementOf(name);
          },
      .homeOf = std::bind_front(&StateTable::stageOf, &states),
      // In a probe, coarser rounding would pass for a dependence on the padding.
      .usesBFloat16 = plan.options.precision == "bf16" && spec.kind != Kind::PaddingProbe};
  Compiled compiled = compileForward(*plan.module, spec, batch, context);
  compiled.graph = runPasses(std::move(compiled.graph), Phase::Backward, Phase::Lower, context);
  return compiled;
}

}  // namespace onnxfit
