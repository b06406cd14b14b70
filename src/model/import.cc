#include "model/import.h"

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/text.h"
#include "model/decoder_inputs.h"
#include "onnx/packed.h"

namespace onnxfit {
namespace {

using Role = StoredTensor::Role;

const StoredTensor& named(const StoredTensors& tensors, const std::string& name) {
  return *std::ranges::find(tensors, name, &StoredTensor::name);
}

void addImpliedInputs(const InputRecords& inputs, const Batch& batch, InputValues& values, Imported& result) {
  for (const onnx::ValueRecord& record : inputs) {
    if (!isCacheSwitch(record) || !batch.arrays.contains(record.name)) continue;
    // As a constant, the switch selects one decoder. As an Input, it would run both.
    result.knownInputs[record.name] = batch.arrays.at(record.name);
    values[record.name] = constant(result.graph, batch.arrays.at(record.name).reshaped({1}));
  }
  addDecoderInputs(inputs, values);
}

}  // namespace

Imported importModel(const onnx::Model& model, const StoredTensors& tensors, const onnx::Names& wanted,
                     onnx::ImportSettings settings, const Batch& batch,
                     const std::function<void(InputValues&)>& editInputs) {
  Imported result;
  Graph& graph = result.graph;
  settings.examples = batch.examples;
  settings.leafValue = [&](const Node& leaf) {
    const std::string& name = leaf.attributes.text("name");
    if (leaf.op == Op::Input && batch.arrays.contains(name)) return result.knownInputs[name] = batch.whole(name);
    if (leaf.op == Op::Input) reject("a shape or a setting depends on random numbers, which is not supported");
    const StoredTensor& tensor = named(tensors, name);
    if (tensor.role != Role::Frozen)
      reject("a shape or a setting depends on the weight \"{}\". Use --freeze on it.", name);
    return tensor.value.converted(leaf.types[0].dtype);
  };

  onnx::Importer importer(model, graph, settings);
  InputValues inputs;
  for (const auto& [name, array] : batch.arrays) inputs[name] = batch.inputOf(graph, name);
  if (editInputs) editInputs(inputs);
  addImpliedInputs(model.graph.requiredInputs(), batch, inputs, result);
  for (const auto& [name, value] : inputs) importer.bind(name, value);
  for (const StoredTensor& tensor : tensors) {
    if (tensor.role == Role::Constant) continue;
    const StoredTensor& original = originalOf(tensor, tensors);
    const Value value = state(graph, original.name, stateType(original));
    importer.bind(tensor.name, tensor.unpacked           ? onnx::unpackFourBits(value, *tensor.unpacked)
                               : tensor.isTransposedCopy ? transposeMatrix(value)
                                                         : value);
  }
  result.values = within(model.path, [&] { return importer.lower(wanted); });
  for (const auto& [name, value] : importer.statistics()) {
    if (named(tensors, name).role == Role::Statistic) graph.updates.push_back({name, value});
  }
  dump(graph, "import");
  return result;
}

}  // namespace onnxfit
