#include "api/gradients.h"

#include <algorithm>

#include "autodiff/gradients.h"
#include "base/error.h"
#include "ir/builder.h"
#include "session/commands.h"

namespace onnxfit {
namespace {

constexpr const char* kSlopePrefix = "onnxfit::slope/";

/// A weight or an input, and its gradient as it adds up over the parts of a batch.
struct Variable {
  std::string name;
  bool isInput;
  Tensor sum;
};

Variable findVariable(const std::string& name, const StoredTensors& tensors, const Dataset& data) {
  if (name != kLabelsInput && data.arrays().contains(name)) {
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

/// Adds each variable's gradient to the outputs: that of the mean loss, or else of its sum.
void addSlopes(Graph& graph, bool ofMean, const std::vector<Variable>& variables, const Compiler& compiler,
               const Batch& batch) {
  const auto layoutOf = [&](const Variable& weight) {
    return compiler.holding(weight.name, weight.sum.type(), 0).layout;
  };
  Values leaves;
  for (const Variable& variable : variables) {
    leaves.push_back(variable.isInput
                         ? input(graph, variable.name, batch.typeOf(variable.name))
                         : state(graph, variable.name, {variable.sum.dtype(), layoutOf(variable).storedShape()}));
  }
  const Value sum = graph.outputs.at(0).value;
  const Value count = std::ranges::find(graph.outputs, kCountOutput, &NamedValue::name)->value;
  const Values slopes = gradients(ofMean ? sum / select(equal(count, 0.0), 1.0, count) : sum, leaves);
  for (size_t i = 0; i < slopes.size(); ++i) {
    if (slopes[i]) graph.outputs.push_back({kSlopePrefix + variables[i].name, slopes[i]});
  }
  graph.updates.clear();
}

/// Adds `part` from the element `offset` on. What lies beyond the end belongs to examples that only fill a batch up.
void addAt(Tensor& sum, int64_t offset, const Tensor& part) {
  const int64_t count = std::min(part.size(), sum.size() - offset);
  for (int64_t i = 0; i < count; ++i) sum.setReal(offset + i, sum.real(offset + i) + part.real(i));
}

}  // namespace

NamedTensors measureGradients(Session& session, const TrainingSetup& setup, Dataset data, const onnx::Names& names,
                              const RandomStream& random) {
  std::vector<Variable> variables;
  for (const std::string& name : names) variables.push_back(findVariable(name, setup.tensors(), data));
  Recipe recipe = setup.task().recipe(recipeName("gradients", names), setup.importSettings());
  const Batcher batcher = setup.batcher(0);
  const int64_t size = batcher.capacity().value_or(data.size());
  // Only a model with a fixed batch size needs its parts added up here, which is slow.
  const bool isWhole = !batcher.capacity();
  Totals totals;
  for (int64_t first = 0; first < data.size(); first += size) {
    const Batch batch = batcher.batch(data, range(first, std::min(first + size, data.size())));
    recipe.complete = [&](Graph& graph) { addSlopes(graph, isWhole, variables, session.compiler(), batch); };
    Executable& executable = session.executable(recipe, batch);
    const NamedTensors outputs = within(data.path(), [&] { return executable(batch.inputs(random, first)); });
    totals.add(outputs);
    for (auto& [name, isInput, sum] : variables) {
      if (!outputs.contains(kSlopePrefix + name)) continue;
      Tensor slope = outputs.at(kSlopePrefix + name);
      if (!isInput) slope = session.compiler().holding(name, sum.type(), 0).layout.unpack(slope);
      if (isWhole) {
        sum = slope.reshaped(sum.shape());
      } else {
        addAt(sum, isInput && sum.rank() > 0 ? first * (sum.size() / data.size()) : 0, slope);
      }
    }
  }
  NamedTensors means;
  for (auto& [name, isInput, sum] : variables) {
    for (int64_t i = 0; i < sum.size() && !isWhole && totals.count > 0; ++i) sum.setReal(i, sum.real(i) / totals.count);
    means[name] = sum;
  }
  return means;
}

}  // namespace onnxfit
