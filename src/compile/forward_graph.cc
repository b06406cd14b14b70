#include "compile/forward_graph.h"

#include <algorithm>

#include "autodiff/gradients.h"
#include "compile/passes.h"
#include "ir/attention.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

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
  if (spec.kind == Kind::Examples) {
    Imported result = module.import(objective.tensors(), spec.mode, batch, /*forLoss=*/true);
    result.graph.outputs = objective.loss(result.values, batch, module.settings(spec.mode)).outputsByExample();
    return result;
  }
  const bool isShare = batch.arrays.contains(kFeatureGradients);
  if (spec.kind == Kind::Features || isShare) {
    Imported result = module.import(objective.tensors(), spec.mode, batch, /*forLoss=*/true);
    const Value features = objective.features(result.values, batch);
    result.graph.outputs =
        isShare ? shareOfLoss(features, batch).outputs(false) : std::vector<NamedValue>{{kFeatures, features}};
    return result;
  }
  return module.importLoss(spec.mode, batch);
}

int64_t replicasOf(const Batch& batch) { return batch.partial.empty() ? 1 : batch.split.devices(); }

bool skipsRows(const StepPlan& plan, const GraphSpec& spec, const Batch& batch) {
  // An input has a gradient in every row of its own.
  const auto isInput = [&](const std::string& name) { return batch.arrays.contains(name); };
  return plan.skipsRows(spec.mode) && batch.examples >= replicasOf(batch) &&
         (spec.kind != Kind::Gradients || std::ranges::none_of(spec.names, isInput));
}

/// Whether the back end has attention for packed rows, which gives its bias no gradient.
std::function<bool(const Node&)> packableAttention(const StepPlan& plan, const GraphSpec& spec, const Graph& graph,
                                                   const Backend& backend) {
  const auto isDifferentiated = [&](const std::string& state) {
    return spec.kind == Kind::Gradients ||
           (spec.kind == Kind::Step && plan.states.at(state).kind == StateKind::TrainedWeight);
  };
  std::vector<bool> learns(graph.nodes().size());
  for (const Node* node : graph.nodes()) {
    learns[node->id] = node->op == Op::State
                           ? isDifferentiated(node->attributes.text("name"))
                           : std::ranges::any_of(node->operands, [&](Value x) { return learns[x.node().id]; });
  }
  return [=, &backend](const Node& node) { return backend.packsAttention() && !learns[node.operands[3].node().id]; };
}

}  // namespace

GraphSpec GraphSpec::ofStep(size_t run, size_t runs) {
  return {.kind = Kind::Step,
          .phase = runs == 1         ? StepPhase::Whole
                   : run + 1 == runs ? StepPhase::Finish
                                     : StepPhase::Accumulate};
}

ForwardGraph::ForwardGraph(const StepPlan& plan, const GraphSpec& spec, const Batch& batch, const Backend& backend,
                           const CompileRoutine& compile)
    : spec_(spec), examples_(batch.examples), replicas_(replicasOf(batch)), skipsRows_(skipsRows(plan, spec, batch)) {
  for (const auto& [name, array] : batch.arrays) types_[name] = array.type();
  Imported imported = importGraph(*plan.module, spec, batch);
  knownInputs_ = imported.knownInputs;
  std::set<std::string> taps;
  for (const std::string& name : spec.kind == Kind::Frozen ? plan.frozenPart.tensors : onnx::Names())
    imported.graph.outputs.push_back({*taps.insert(GraphSpec::frozenOutput(name)).first, imported.named.at(name)});
  const bool hasFrozenInput = batch.arrays.contains(kFrozenInput) && !plan.frozenPart.tensors.empty();
  graph_ =
      withoutDeadNodes(hasFrozenInput ? withFrozenInput(imported, plan.frozenPart, batch) : std::move(imported.graph));
  graph_ = runPasses(std::move(graph_), Phase::Reveal, Phase::Reveal, {backend, &plan.states.distribution()});
  if (!skipsRows_ || !backend.wantsOptimisation()) return;

  const DemandSpec wanted{batch.examples, packableAttention(plan, spec, graph_, backend), taps};
  if (demand.emplace(std::move(graph_), wanted).savesAnything() && compile) census.emplace(*demand, compile);
}

bool ForwardGraph::suits(const StepPlan& plan, const GraphSpec& spec, const Batch& batch) const {
  const auto isAlike = [](const auto& array, const auto& type) {
    return array.first == type.first && array.second.type() == type.second;
  };
  return spec.kind == spec_.kind && spec.mode == spec_.mode && spec.names == spec_.names &&
         batch.examples == examples_ && replicasOf(batch) == replicas_ &&
         std::ranges::equal(batch.arrays, types_, isAlike) && skipsRows(plan, spec, batch) == skipsRows_ &&
         std::ranges::all_of(knownInputs_, [&](const auto& known) { return batch.whole(known.first) == known.second; });
}

Ints ForwardGraph::groupsOf(const Batch& batch) const {
  Ints groups = Split::balanced(batch.examples, replicas_).bounds;
  for (int64_t& bound : groups) bound *= demand.value().causes[0].grid[0] / batch.examples;
  return groups;
}

Census ForwardGraph::takeCensus(const Batch& batch) {
  NamedTensors arrays;
  for (const std::string& name : census.value().inputs()) arrays[name] = batch.whole(name);
  return census.value().take(std::move(arrays), groupsOf(batch));
}

}  // namespace onnxfit
