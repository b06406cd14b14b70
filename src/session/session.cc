#include "session/session.h"

#include <algorithm>

#include "backends/cpu/backend.h"
#include "backends/reference/backend.h"
#include "base/error.h"
#include "ir/builder.h"
#include "session/decoder_inputs.h"
#include "session/pipeline.h"

namespace onnxfit {
namespace {

using Role = StoredTensor::Role;

/// Bounds the memory of a run whose batches keep needing new executables.
constexpr size_t kMostExecutables = 32;

std::unique_ptr<Backend> makeBackend(const CommonOptions& options) {
  constexpr int kMostThreads = 4096;
  if (options.threads < 0 || options.threads > kMostThreads) reject("--threads must be from 1 to {}", kMostThreads);
  if (options.precision != "fp32") reject("--precision \"{}\" is not available. Use fp32.", options.precision);
  if (options.device == "cpu") return makeCpuBackend(options.threads);
  if (options.device == "reference") return makeReferenceBackend();
  reject("--device \"{}\" is not available. Use cpu.", options.device);
}

TensorType stateType(const Tensor& value) { return {onnx::computeType(value.dtype()), value.shape()}; }

const StoredTensor& named(const StoredTensors& tensors, const std::string& name) {
  return *std::ranges::find(tensors, name, &StoredTensor::name);
}

std::map<std::string, Value> inputValues(const onnx::Model& model, Graph& graph, const NamedTensors& batch,
                                         NamedTensors& knownInputs) {
  std::map<std::string, Value> values;
  for (const auto& [name, array] : batch) values[name] = input(graph, name, array.type());
  const InputRecords inputs = model.graph.requiredInputs();
  for (const onnx::ValueRecord& record : inputs) {
    if (!isCacheSwitch(record) || !batch.contains(record.name)) continue;
    // As a constant it selects one decoder. As an Input it would run both.
    knownInputs[record.name] = batch.at(record.name);
    values[record.name] = constant(graph, batch.at(record.name).reshaped({1}));
  }
  addDecoderInputs(inputs, values);
  return values;
}

}  // namespace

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

Graph importGraph(const onnx::Model& model, const StoredTensors& tensors, const Recipe& recipe,
                  const NamedTensors& batch, int64_t examples, NamedTensors& knownInputs) {
  onnx::ImportSettings settings = recipe.settings;
  settings.examples = examples;
  settings.leafValue = [&](const Node& leaf) {
    const std::string& name = leaf.attributes.text("name");
    if (leaf.op == Op::Input && batch.contains(name)) {
      // A copy, because the batch's memory is reused.
      return knownInputs[name] = batch.at(name).transposed(range(0, leaf.types[0].rank()));
    }
    if (leaf.op == Op::Input) reject("a shape or a setting depends on random numbers, which is not supported");
    const StoredTensor& tensor = named(tensors, name);
    if (tensor.role != Role::Frozen)
      reject("a shape or a setting depends on the weight \"{}\". Use --freeze on it.", name);
    return tensor.value.converted(leaf.types[0].dtype);
  };

  Graph graph;
  onnx::Importer importer(model, graph, settings);
  for (const auto& [name, value] : inputValues(model, graph, batch, knownInputs)) importer.bind(name, value);
  for (const StoredTensor& tensor : tensors) {
    if (tensor.role == Role::Constant) continue;
    const StoredTensor& original = tensor.tiedTo.empty() ? tensor : named(tensors, tensor.tiedTo);
    const Value value = state(graph, original.name, stateType(original.value));
    importer.bind(tensor.name, tensor.isTransposedCopy ? transposeMatrix(value) : value);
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
  return graph;
}

Session::Session(const onnx::Model& model, StoredTensors tensors, const CommonOptions& options)
    : model_(model), tensors_(std::move(tensors)), backend_(makeBackend(options)), workspace_(*backend_) {
  for (const StoredTensor& tensor : tensors_) {
    if (tensor.isState()) workspace_.write(tensor.name, tensor.value.converted(stateType(tensor.value).dtype));
  }
  for (const auto& [path, file] : model.files) file->releasePages();
}

Executable& Session::executable(const Recipe& recipe, const NamedTensors& batch, int64_t examples) {
  Compiled wanted{.recipe = recipe.name};
  for (const auto& [name, array] : batch) wanted.types[name] = array.type();
  const auto found = std::ranges::find_if(compiled_, [&](const Compiled& candidate) {
    return candidate.recipe == wanted.recipe && candidate.types == wanted.types &&
           std::ranges::all_of(candidate.values,
                               [&](const auto& known) { return batch.at(known.first) == known.second; });
  });
  if (found != compiled_.end()) {
    compiled_.splice(compiled_.begin(), compiled_, found);
  } else {
    Graph graph = optimiseForward(importGraph(model_, tensors_, recipe, batch, examples, wanted.values), *backend_);
    if (recipe.addBackward) recipe.addBackward(graph);
    wanted.executable = std::make_unique<Executable>(optimiseStep(std::move(graph), *backend_), workspace_);
    compiled_.push_front(std::move(wanted));
    if (compiled_.size() > kMostExecutables) compiled_.pop_back();
  }
  return *compiled_.front().executable;
}

std::vector<const Executable*> Session::executables() const {
  std::vector<const Executable*> all;
  for (const Compiled& compiled : compiled_) all.push_back(compiled.executable.get());
  return all;
}

void Session::finishInto(onnx::Model& model) {
  compiled_.clear();
  workspace_.releaseArena();
  for (const StoredTensor& tensor : tensors_) {
    if (tensor.role != Role::Trained && tensor.role != Role::Statistic) continue;
    Tensor value = workspace_.read(tensor.tiedTo.empty() ? tensor.name : tensor.tiedTo).converted(tensor.value.dtype());
    if (!value.allFinite()) {
      reject("training made \"{}\" infinite or NaN as {}, so nothing was written. Try a lower --lr, or --clip-norm.",
             tensor.name, nameOf(value.dtype()));
    }
    onnx::TensorRecord& record = *model.graph.storedTensor(tensor.name);
    record.value = tensor.isTransposedCopy ? value.transposed({1, 0}) : value;
    record.edited = true;
  }
}

}  // namespace onnxfit
