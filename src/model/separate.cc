#include "model/separate.h"

#include <algorithm>

#include "base/measures.h"
#include "model/lift.h"
#include "model/tensor_uses.h"
#include "onnx/editor.h"
#include "onnx/linear_model.h"

namespace onnxfit {
namespace {

/// What an initialiser leaves behind, as opposed to values that only training or sharing could make equal.
bool isTrivial(const Tensor& value) {
  return value.size() > 0 && isUniform(value) && (value.size() > 1 || value.real(0) == 0 || value.real(0) == 1);
}

void separateAliases(onnx::Model& model) {
  std::map<std::string, const onnx::TensorRecord*> sources;
  for (const onnx::TensorRecord& tensor : model.graph.initializers) sources[tensor.name] = &tensor;
  const TensorUses uses(model, model.graph.outputNames());
  std::vector<onnx::TensorRecord> aliases;
  for (const onnx::NodeRecord& node : model.graph.nodes) {
    if (node.qualifiedType() != "Identity" || node.inputs.size() != 1 || node.outputs.size() != 1) continue;
    const auto source = sources.find(node.inputs[0]);
    if (source == sources.end() || !isFloat(source->second->value.dtype())) continue;
    const std::string& name = node.outputs[0];
    const Tensor& value = source->second->value;
    sources[name] = source->second;
    if (uses.directUses(node.inputs[0]).size() < 2 || (isAnonymous(name) && !isTrivial(value))) continue;
    if (uses.judge(name, value, uses.directUses(name)).kind == TensorKind::Constant) continue;
    aliases.push_back({.name = name, .value = value, .external = source->second->external});
  }
  onnx::Editor editor(model);
  for (onnx::TensorRecord& alias : aliases) editor.materialiseAlias(std::move(alias));
}

using Uses = std::vector<TensorUses::Use>;

/// The uses of a merged tensor, by what each was before the merge.
struct Owners {
  std::vector<Uses> parameters;
  Uses constants;  ///< These need its value kept.
  bool isReadInSubgraph = false;
};

Owners findOwners(const onnx::GraphRecord& graph, const TensorUses& uses, const onnx::TensorRecord& tensor) {
  Owners owners;
  for (const TensorUses::Use& use : uses.directUses(tensor.name)) {
    if (use.node->type == "Shape") continue;
    if (use.node < graph.nodes.data() || use.node >= graph.nodes.data() + graph.nodes.size()) {
      owners.isReadInSubgraph = true;
    } else if (uses.judge(tensor.name, tensor.value, {use}).kind == TensorKind::Constant) {
      owners.constants.push_back(use);
    } else {
      const auto isSameLayer = [&](const Uses& layer) { return isLayerAppliedAgain(layer[0], use); };
      const auto layer = std::ranges::find_if(owners.parameters, isSameLayer);
      (layer != owners.parameters.end() ? *layer : owners.parameters.emplace_back()).push_back(use);
    }
  }
  return owners;
}

void separateUses(onnx::Model& model) {
  const TensorUses uses(model, model.graph.outputNames());
  onnx::Editor editor(model);
  std::vector<onnx::NodeRecord>& nodes = model.graph.nodes;
  for (const onnx::TensorRecord& tensor : std::vector(model.graph.initializers)) {
    if (uses.directUses(tensor.name).size() < 2 || !isFloat(tensor.value.dtype())) continue;
    if (!isTrivial(tensor.value) && tensor.value.size() != 1) continue;
    const auto giveCopy = [&](const Uses& readers, const std::string& wish) {
      const std::string copy = editor.addInitializer(wish.empty() ? tensor.name : wish, tensor.value);
      for (const TensorUses::Use& use : readers) nodes[use.node - nodes.data()].inputs[use.position] = copy;
    };
    const auto nameFor = [&](const Uses& layer) { return sourceName(layer[0], tensor.value); };
    auto [parameters, constants, isReadInSubgraph] = findOwners(model.graph, uses, tensor);
    // A learned scalar may happen to equal a constant. Its own uses are real sharing.
    if (!isTrivial(tensor.value)) {
      if (!parameters.empty() && !constants.empty()) giveCopy(constants, tensor.name + "_fixed");
      continue;
    }
    // The original stays with subgraphs, or with the layer that it is named after, or with the constants, or else with
    // the first layer.
    auto namesake = std::ranges::find(parameters, tensor.name, nameFor);
    // Only its name may show that a scalar is learned.
    if (namesake == parameters.end() && tensor.value.size() == 1 && namesParameter(tensor.name))
      namesake = parameters.begin();
    if (!isReadInSubgraph && namesake != parameters.end()) {
      parameters.erase(namesake);
      if (!constants.empty()) giveCopy(constants, tensor.name + "_fixed");
    } else if (!isReadInSubgraph && constants.empty() && !parameters.empty()) {
      parameters.erase(parameters.begin());
    }
    for (const Uses& layer : parameters) giveCopy(layer, nameFor(layer));
  }
}

}  // namespace

void separateMergedParameters(onnx::Model& model) {
  onnx::expandLinearModels(model);
  liftWeights(model);
  separateAliases(model);
  separateUses(model);
}

}  // namespace onnxfit
