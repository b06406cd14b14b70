#include "train/separate.h"

#include "onnx/editor.h"
#include "train/tensor_uses.h"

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

void separateUses(onnx::Model& model) {
  const TensorUses uses(model, model.graph.outputNames());
  onnx::Editor editor(model);
  std::vector<onnx::NodeRecord>& nodes = model.graph.nodes;
  for (const onnx::TensorRecord& tensor : std::vector(model.graph.initializers)) {
    const std::vector<TensorUses::Use>& direct = uses.directUses(tensor.name);
    if (direct.size() < 2 || !isFloat(tensor.value.dtype()) || !isTrivial(tensor.value)) continue;
    // The original goes to the uses that need its value kept, or else to the first.
    std::vector<TensorUses::Use> changing;
    bool isOriginalTaken = false;
    for (const TensorUses::Use& use : direct) {
      const bool isInMainGraph = use.node >= nodes.data() && use.node < nodes.data() + nodes.size();
      if (isInMainGraph && uses.judge(tensor.name, tensor.value, {use}).kind != TensorKind::Constant) {
        changing.push_back(use);
      } else {
        isOriginalTaken |= use.node->type != "Shape";
      }
    }
    for (size_t i = isOriginalTaken ? 0 : 1; i < changing.size(); ++i) {
      const std::string wish = sourceName(changing[i], tensor.value);
      nodes[changing[i].node - nodes.data()].inputs[changing[i].position] =
          editor.addInitializer(wish.empty() ? tensor.name : wish, tensor.value);
    }
  }
}

}  // namespace

void separateMergedParameters(onnx::Model& model) {
  separateAliases(model);
  separateUses(model);
}

}  // namespace onnxfit
