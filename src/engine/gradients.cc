#include "engine/gradients.h"

#include <algorithm>

#include "base/error.h"
#include "engine/prediction.h"
#include "engine/step.h"

namespace onnxfit {
namespace {

/// A weight or an input, and its gradient as it adds up over the parts of a batch.
struct Variable {
  std::string name;
  bool isInput;
  Tensor sum;
};

Variable findVariable(const std::string& name, const StoredTensors& tensors, const Dataset& data) {
  if (data.arrays().contains(name) && !name.starts_with("onnxfit::")) {
    const TensorType& type = data.arrays().at(name).type();
    if (!isFloat(type.dtype)) reject("input \"{}\" holds {}, and only floats have gradients", name, nameOf(type.dtype));
    if (type.rank() > 0 && !data.hasRowPerExample(name)) reject("input \"{}\" is ragged, so it has no gradient", name);
    return {name, true, Tensor(type)};
  }
  const auto tensor = std::ranges::find(tensors, name, &StoredTensor::name);
  if (tensor == tensors.end() || !tensor->isState() || tensor->role == StoredTensor::Role::Statistic) {
    reject("\"{}\" is neither a weight nor an input that the loss depends on. `weights` lists the former.", name);
  }
  return {name, false, Tensor(stateType(*tensor))};
}

/// Adds `part` from the element `offset` on. What lies beyond the end belongs to examples that only fill a batch up.
void addAt(Tensor& sum, int64_t offset, const Tensor& part) {
  const int64_t count = std::min(part.size(), sum.size() - offset);
  for (int64_t i = 0; i < count; ++i) sum.setReal(offset + i, sum.real(offset + i) + part.real(i));
}

/// A weight's gradient, from the parts that the ranks of the first replica and stage have put out.
Tensor joinParts(const StepPlan& plan, const std::string& weight, const std::vector<NamedTensors>& outputs) {
  Tensor whole(plan.states.at(weight).type);
  for (int64_t device = 0; device < plan.mesh().devices; ++device) {
    const ShardSpec spec = plan.states.specOf(weight, device);
    Tensor part = spec.layout.unpack(outputs[device].at(GraphSpec::gradientOutput(weight)));
    if (!spec.split) return part;
    spec.split->putPart(whole, part, device);
  }
  return whole;
}

}  // namespace

NamedTensors measureGradients(Engine& engine, Loader& data, const onnx::Names& names) {
  const StepPlan& plan = engine.plan();
  requireOneResult(plan);
  std::vector<Variable> variables;
  for (const std::string& name : names) variables.push_back(findVariable(name, engine.module().tensors, *data.data()));
  const Selection all = data.all();
  const RandomStream random = randomOfStep(engine.options().seed, engine.position().step + 1);
  // Every replica computes all of it. Only a model with a fixed batch size needs its parts added up here, which is
  // slow.
  const BatchRules rules{.fixedSize = plan.batching.fixedSize};
  Totals totals;
  for (const Chunk part : rules.runsOf(all.size())) {
    const Batch batch = Batcher(rules).batch(all, part);
    std::vector<NamedTensors> outputs(plan.mesh().ranks());
    engine.onEachRank([&](Rank& rank) {
      outputs[rank.communicator().rank()] =
          rank.run({GraphSpec::Kind::Gradients, onnx::Mode::Training, names}, batch, data.name(), random);
    });
    totals.add(outputs[0]);
    for (auto& [name, isInput, sum] : variables) {
      if (!outputs[0].contains(GraphSpec::gradientOutput(name))) continue;
      const Tensor gradient = isInput ? outputs[0].at(GraphSpec::gradientOutput(name)) : joinParts(plan, name, outputs);
      if (rules.fixedSize) {
        addAt(sum, isInput && sum.rank() > 0 ? part.first * (sum.size() / all.size()) : 0, gradient);
      } else {
        sum = gradient.reshaped(sum.shape());
      }
    }
  }
  NamedTensors means;
  for (auto& [name, isInput, sum] : variables) {
    for (int64_t i = 0; i < sum.size() && rules.fixedSize && totals.count > 0; ++i)
      sum.setReal(i, sum.real(i) / totals.count);
    means[name] = sum;
  }
  return means;
}

}  // namespace onnxfit
