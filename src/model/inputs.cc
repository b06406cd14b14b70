#include "model/inputs.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "data/streaming.h"
#include "ir/index_check.h"
#include "model/ragged_inputs.h"
#include "onnx/importer.h"

namespace onnxfit {
namespace {

void checkShape(const onnx::ValueRecord& input, const Shape& shape) {
  if (!fitsDeclaredShape(input, shape)) {
    reject("its shape is {}, but the model takes {}. Reshape it, with examples along the first axis.", toString(shape),
           input.describeShape());
  }
}

/// A scalar, which belongs to every example.
Tensor oneFlag(const Tensor& flags) {
  const Ints values = flags.integers();
  if (values.empty() || std::ranges::count(values, values[0]) != flags.size()) {
    reject("it must hold one value for all examples");
  }
  return Tensor::ofInts({flags.dtype(), {}}, {values[0]});
}

std::optional<int64_t> fixedBatchSize(const InputRecords& inputs) {
  for (const onnx::ValueRecord& input : inputs) {
    if (!showsBatchSize(input)) continue;
    if (input.shape && !input.shape->empty() && input.shape->front().size > 0) return input.shape->front().size;
  }
  return std::nullopt;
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

/// The Inputs whose elements reach `value` unchanged.
std::set<std::string> inputsBehind(Value value) {
  std::set<std::string> names;
  std::set<int> seen;
  for (Values pending = {value}; !pending.empty();) {
    const Node& node = pending.back().node();
    pending.pop_back();
    if (node.op == Op::Input) names.insert(node.attributes.text("name"));
    const bool onlyMoves =
        node.op == Op::Reshape || node.op == Op::Transpose || node.op == Op::Cast || node.op == Op::Concat;
    if (onlyMoves && seen.insert(node.id).second) std::ranges::copy(node.operands, back_inserter(pending));
  }
  return names;
}

}  // namespace

ModelInputs::ModelInputs(const onnx::Model& model, const onnx::Names& tensors) {
  requireSupported(model, tensors);
  records = neededInputs(model, tensors);
  ragged = raggedInputs(model, tensors);
  fixedBatch = fixedBatchSize(records);
}

std::string chooseOutput(const onnx::Model& model, const std::string& requested) {
  if (requested.empty()) return model.graph.outputs.at(0).name;
  if (!model.graph.definedNames().contains(requested)) {
    reject("{}: there is no tensor \"{}\". The model's outputs are {}.", model.path, requested,
           quotedList(model.graph.outputNames()));
  }
  return requested;
}

bool fitsDeclaredShape(const onnx::ValueRecord& input, const Shape& shape) {
  if (!input.shape) return true;
  bool fits = input.shape->size() == shape.size();
  for (size_t axis = 1; fits && axis < shape.size(); ++axis) {
    fits = (*input.shape)[axis].size.value_or(shape[axis]) == shape[axis];
  }
  return fits;
}

InputRecords neededInputs(const onnx::Model& model, const onnx::Names& outputs) {
  std::set<std::string> used(outputs.begin(), outputs.end());
  const std::vector<bool> needed = model.graph.nodesNeededFor(outputs);
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    for (std::string& name : model.graph.nodes[i].usedNames()) used.insert(std::move(name));
  }
  InputRecords inputs = model.graph.requiredInputs();
  std::erase_if(inputs, [&](const onnx::ValueRecord& input) { return !used.contains(input.name); });
  for (const onnx::ValueRecord& input : inputs) {
    if (!input.dtype) reject("{}: input \"{}\" is not a tensor of a supported element type", model.path, input.name);
    if (fixedBatchSize({input}) > kLargestFixedBatch) {
      reject("{}: input \"{}\" has a fixed batch size above {}. Export the model with a dynamic one.", model.path,
             input.name, kLargestFixedBatch);
    }
  }
  return inputs;
}

NamedTensors arraysFor(const InputRecords& inputs, const ArrayFile& file) {
  NamedTensors arrays;
  for (const onnx::ValueRecord& input : inputs) {
    if (!file.contains(input.name) && isOptionalDecoderInput(input, inputs)) continue;
    const Tensor& array = file.get(input.name, "the model's input of that name");
    within(describeArray(file.path, input.name), [&] {
      if (!isCacheSwitch(input)) checkShape(input, array.shape());
      const Tensor converted = convertLosslessly(array, onnx::computeType(input.dtype.value()));
      arrays[input.name] = isCacheSwitch(input) ? oneFlag(converted) : converted;
    });
  }
  return arrays;
}

void checkIndicesAhead(const Graph& graph, const std::string& path, const NamedTensors& arrays,
                       const std::function<std::string(const std::string&)>& arrayName) {
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::CheckIndex) continue;
    const IndexCheck rule(*node);
    for (const std::string& name : inputsBehind(node->operands[0])) {
      const Tensor array = arrays.contains(name) ? arrays.at(name) : Tensor();
      if (const auto bad = findPosition(array, [&](int64_t i) { return !rule.accepts(array.integer(i)); })) {
        reject("{}, {}: {}", describeArray(path, arrayName(name)), describePosition(array, *bad),
               rule.complaint(array.integer(*bad)));
      }
    }
  }
}

}  // namespace onnxfit
