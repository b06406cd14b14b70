#include "train/step.h"

#include <algorithm>

#include "autodiff/gradients.h"
#include "base/error.h"
#include "ir/builder.h"

namespace onnxfit {
namespace {

constexpr const char* kGradientPrefix = "onnxfit::gradient/";
constexpr const char* kOutputPrefix = "onnxfit::total/";

Value outputNamed(const Graph& graph, std::string_view name) {
  return std::ranges::find(graph.outputs, name, &NamedValue::name)->value;
}

/// `addend` plus what the earlier micro-batches left, which the last one clears.
Value accumulated(const std::string& name, Value addend, StepPhase phase, bool isSharded = false) {
  if (phase == StepPhase::Whole) return addend;
  Graph& graph = addend.graph();
  const Value old = state(graph, name, addend.type());
  const Value sum = isSharded ? placed(old, "shard") + placed(addend, "shard") : old + addend;
  graph.updates.push_back({name, phase == StepPhase::Accumulate ? sum : fullLike(sum, 0)});
  return sum;
}

/// A column that is true in the weight's fixed rows. Null if it has none.
Value fixedRowMask(Graph& graph, const TrainedWeight& weight) {
  if (weight.fixedRows.empty()) return {};
  Tensor mask({DType::Bool, {weight.type.shape[0], 1}});
  for (const int64_t row : weight.fixedRows) mask.setInteger(row, 1);
  return constant(graph, mask);
}

/// Batch-norm statistics would otherwise drift apart.
void averageUpdatesOverReplicas(Graph& graph) {
  for (NamedValue& update : graph.updates) {
    const Value replicas = placed(full(graph, {update.value.dtype(), {}}, 1), "addend");
    update.value = placed(update.value, "addend") / replicas;
  }
}

}  // namespace

void appendTrainingStep(Graph& graph, StepPhase phase, const std::vector<TrainedWeight>& weights,
                        const Optimizer& optimizer, LossScope scope) {
  graph.setOrigin("the loss");
  const Value lossSum = outputNamed(graph, kLossSumOutput);
  if (scope == LossScope::OneReplica) {
    sumOutputsOverReplicas(graph);
    averageUpdatesOverReplicas(graph);
  }
  for (auto& [name, value] : graph.outputs) value = accumulated(kOutputPrefix + name, value, phase);
  // The partitioner takes the first root for the end of the forward pass.
  if (phase == StepPhase::Accumulate)
    std::ranges::rotate(graph.updates, graph.updates.end() - std::ssize(graph.outputs));
  // A batch in which no label counts has a gradient of zero.
  const Value share = 1.0 / maximum(outputNamed(graph, kCountOutput), 1.0);

  Values values;
  for (const TrainedWeight& weight : weights) values.push_back(state(graph, weight.name, weight.type));
  const Values slopes = gradients(phase == StepPhase::Whole ? lossSum * share : lossSum, values);

  std::vector<Optimizer::Parameter> parameters;
  for (size_t i = 0; i < weights.size(); ++i) {
    const TrainedWeight& weight = weights[i];
    if (!slopes[i]) continue;
    graph.setOrigin(fmt::format("the gradient of \"{}\"", weight.name));
    Value gradient = scope == LossScope::OneReplica ? placed(slopes[i], "addend") : slopes[i];
    gradient = accumulated(kGradientPrefix + weight.name, gradient, phase, weight.shardsAccumulator);
    if (scope != LossScope::OneDevice) gradient = placed(gradient, weight.shardsUpdate ? "shard" : "whole");
    if (phase != StepPhase::Whole) gradient = gradient * cast(share, gradient.dtype());
    parameters.push_back({weight.name, weight.shardsUpdate ? placed(values[i], "shard") : values[i], gradient,
                          weight.decays, fixedRowMask(graph, weight), weight.shardsUpdate});
  }
  if (parameters.empty()) {
    reject(
        "the loss depends on no weight that trains. `onnxfit inspect` shows what would train and why, and --train "
        "overrides it.");
  }
  if (phase == StepPhase::Accumulate) return graph.outputs.clear();
  if (const Value norm = optimizer.appendUpdates(std::move(parameters)))
    graph.outputs.push_back({kGradientNormOutput, norm});
}

void sumOutputsOverReplicas(Graph& graph) {
  for (NamedValue& output : graph.outputs) output.value = placed(output.value, "addend");
}

bool isGradientAccumulator(const std::string& state) { return state.starts_with(kGradientPrefix); }
bool isOutputAccumulator(const std::string& state) { return state.starts_with(kOutputPrefix); }

}  // namespace onnxfit
