#include "session/feeds.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "data/streaming.h"
#include "ir/index_check.h"
#include "onnx/importer.h"
#include "session/decoder_inputs.h"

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

}  // namespace

std::string describeArray(const std::string& path, const std::string& name) {
  return fmt::format("{}: array \"{}\"", path, name);
}

bool fitsDeclaredShape(const onnx::ValueRecord& input, const Shape& shape) {
  if (!input.shape) return true;
  bool fits = input.shape->size() == shape.size();
  for (size_t axis = 1; fits && axis < shape.size(); ++axis) {
    fits = (*input.shape)[axis].size.value_or(shape[axis]) == shape[axis];
  }
  return fits;
}

std::vector<onnx::ValueRecord> neededInputs(const onnx::Model& model, const onnx::Names& outputs) {
  std::set<std::string> used(outputs.begin(), outputs.end());
  const std::vector<bool> needed = model.graph.nodesNeededFor(outputs);
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    for (std::string& name : model.graph.nodes[i].usedNames()) used.insert(std::move(name));
  }
  std::vector<onnx::ValueRecord> inputs = model.graph.requiredInputs();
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

std::optional<int64_t> fixedBatchSize(const std::vector<onnx::ValueRecord>& inputs) {
  for (const onnx::ValueRecord& input : inputs) {
    if (!showsBatchSize(input)) continue;
    if (input.shape && !input.shape->empty() && input.shape->front().size > 0) return input.shape->front().size;
  }
  return std::nullopt;
}

NamedTensors arraysFor(const std::vector<onnx::ValueRecord>& inputs, const ArrayFile& file) {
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
    Value source = node->operands[0];
    while (source.op() == Op::Reshape || source.op() == Op::Transpose || source.op() == Op::Cast)
      source = source.operand(0);
    if (source.op() != Op::Input || !arrays.contains(source.node().attributes.text("name"))) continue;
    const std::string& name = source.node().attributes.text("name");
    const Tensor& array = arrays.at(name);
    const IndexCheck rule(*node);
    if (const auto bad = findPosition(array, [&](int64_t i) { return !rule.accepts(array.integer(i)); })) {
      reject("{}, {}: {}", describeArray(path, arrayName(name)), describePosition(array, *bad),
             rule.complaint(array.integer(*bad)));
    }
  }
}

}  // namespace onnxfit
