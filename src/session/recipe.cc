#include "session/recipe.h"

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "onnx/packed.h"
#include "session/decoder_inputs.h"

namespace onnxfit {
namespace {

using Role = StoredTensor::Role;

const StoredTensor& named(const StoredTensors& tensors, const std::string& name) {
  return *std::ranges::find(tensors, name, &StoredTensor::name);
}

std::map<std::string, Value> inputValues(const onnx::Model& model, const Recipe& recipe, Graph& graph,
                                         const Batch& batch, NamedTensors& knownInputs) {
  std::map<std::string, Value> values;
  for (const auto& [name, array] : batch.arrays) values[name] = input(graph, name, batch.typeOf(name));
  if (recipe.editInputs) recipe.editInputs(values);
  const InputRecords inputs = model.graph.requiredInputs();
  for (const onnx::ValueRecord& record : inputs) {
    if (!isCacheSwitch(record) || !batch.arrays.contains(record.name)) continue;
    // As a constant it selects one decoder. As an Input it would run both.
    knownInputs[record.name] = batch.arrays.at(record.name);
    values[record.name] = constant(graph, batch.arrays.at(record.name).reshaped({1}));
  }
  addDecoderInputs(inputs, values);
  return values;
}

}  // namespace

const StoredTensor& originalOf(const StoredTensor& tensor, const StoredTensors& tensors) {
  return tensor.tiedTo.empty() ? tensor : named(tensors, tensor.tiedTo);
}

StoredTensors frozenWeights(const onnx::Model& model, const onnx::Names& outputs) {
  StoredTensors tensors = findWeights(model, outputs);
  for (StoredTensor& tensor : tensors) {
    if (tensor.role != Role::Constant) tensor.role = Role::Frozen;
  }
  return tensors;
}

TensorType stateType(const StoredTensor& tensor) {
  return {onnx::computeType(tensor.value.dtype()), tensor.value.shape()};
}

void requireSupported(const onnx::Model& model, const onnx::Names& tensors) {
  std::string list;
  for (const auto& [name, count] : onnx::unsupportedOperators(model, tensors)) {
    list += fmt::format("{}{} ({} node{})", list.empty() ? "" : ", ", name, count, count == 1 ? "" : "s");
  }
  if (list.empty()) return;
  reject(
      "{}: these operators are not supported: {}. Export the model without them, or choose a tensor before them "
      "with --model-output.",
      model.path, list);
}

Graph importGraph(const onnx::Model& model, const StoredTensors& tensors, const Recipe& recipe, const Batch& batch,
                  NamedTensors* knownInputs) {
  NamedTensors known;
  onnx::ImportSettings settings = recipe.settings;
  settings.examples = batch.examples;
  settings.leafValue = [&](const Node& leaf) {
    const std::string& name = leaf.attributes.text("name");
    if (leaf.op == Op::Input && batch.arrays.contains(name)) return known[name] = batch.whole(name);
    if (leaf.op == Op::Input) reject("a shape or a setting depends on random numbers, which is not supported");
    const StoredTensor& tensor = named(tensors, name);
    if (tensor.role != Role::Frozen)
      reject("a shape or a setting depends on the weight \"{}\". Use --freeze on it.", name);
    return tensor.value.converted(leaf.types[0].dtype);
  };

  Graph graph;
  onnx::Importer importer(model, graph, settings);
  for (const auto& [name, value] : inputValues(model, recipe, graph, batch, known)) importer.bind(name, value);
  for (const StoredTensor& tensor : tensors) {
    if (tensor.role == Role::Constant) continue;
    const StoredTensor& original = originalOf(tensor, tensors);
    const Value value = state(graph, original.name, stateType(original));
    importer.bind(tensor.name, tensor.unpacked           ? onnx::unpackFourBits(value, *tensor.unpacked)
                               : tensor.isTransposedCopy ? transposeMatrix(value)
                                                         : value);
  }
  const Values values = within(model.path, [&] { return importer.lower(recipe.tensors); });
  for (const auto& [name, value] : importer.statistics()) {
    if (named(tensors, name).role == Role::Statistic) graph.updates.push_back({name, value});
  }
  if (recipe.addOutputs) {
    recipe.addOutputs(graph, values, batch);
  } else {
    for (size_t i = 0; i < values.size(); ++i) graph.outputs.push_back({recipe.tensors[i], values[i]});
  }
  if (knownInputs != nullptr) *knownInputs = std::move(known);
  return graph;
}

}  // namespace onnxfit
