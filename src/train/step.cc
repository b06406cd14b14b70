#include "train/step.h"

#include <algorithm>

#include "autodiff/gradients.h"
#include "base/error.h"
#include "ir/builder.h"

namespace onnxfit {
namespace {

Value outputNamed(const Graph& graph, std::string_view name) {
  return std::ranges::find(graph.outputs, name, &NamedValue::name)->value;
}

/// `addend` plus what the earlier micro-batches left, which the last one clears.
Value accumulated(const std::string& name, Value addend, StepPhase phase) {
  Graph& graph = addend.graph();
  const Value sum = state(graph, name, addend.type()) + addend;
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

}  // namespace

void appendTrainingStep(Graph& graph, StepPhase phase, const std::vector<TrainedWeight>& weights,
                        const Optimizer& optimizer) {
  graph.setOrigin("the loss");
  const Value lossSum = outputNamed(graph, kLossSumOutput);
  Value count = outputNamed(graph, kCountOutput);
  if (phase != StepPhase::Whole) count = accumulated("onnxfit::count", count, phase);
  // A batch in which no label counts has a gradient of zero.
  const Value share = 1.0 / maximum(count, 1.0);

  Values values;
  for (const TrainedWeight& weight : weights) values.push_back(state(graph, weight.name, weight.type));
  const Values slopes = gradients(phase == StepPhase::Whole ? lossSum * share : lossSum, values);

  std::vector<Optimizer::Parameter> parameters;
  for (size_t i = 0; i < weights.size(); ++i) {
    Value gradient = slopes[i];
    if (!gradient) continue;
    if (phase != StepPhase::Whole) {
      gradient = accumulated("onnxfit::gradient/" + weights[i].name, gradient, phase) * cast(share, gradient.dtype());
    }
    parameters.push_back({weights[i].name, values[i], gradient, weights[i].decays, fixedRowMask(graph, weights[i])});
  }
  if (parameters.empty()) {
    reject(
        "the loss depends on no weight that trains. `onnxfit inspect` shows what would train and why, and --train "
        "overrides it.");
  }
  if (phase == StepPhase::Accumulate) return;
  if (const Value norm = optimizer.appendUpdates(std::move(parameters)))
    graph.outputs.push_back({kGradientNormOutput, norm});
}

}  // namespace onnxfit
