#include "onnx/name_index.h"

#include <algorithm>

namespace onnxfit::onnx {

bool Definition::is(std::initializer_list<std::string_view> types) const {
  return node != nullptr && std::ranges::find(types, node->type) != types.end();
}

Definition Definition::operand(size_t position) const {
  if (node == nullptr || position >= node->inputs.size()) return {};
  const Definition found = scope->find(node->inputs[position]);
  return found.scope == scope && found.node != nullptr && found.node >= node ? Definition() : found;
}

NameIndex::NameIndex(const GraphRecord& graph, const NameIndex* outer) : graph_(graph), outer_(outer) {
  const auto define = [&](const std::string& name, const NodeRecord* node, const TensorRecord* stored) {
    if (!name.empty()) definitions_.try_emplace(name, Definition{this, name, node, stored});
  };
  for (const TensorRecord& tensor : graph.initializers) define(tensor.name, nullptr, &tensor);
  for (const ValueRecord& input : graph.inputs) define(input.name, nullptr, nullptr);
  for (const NodeRecord& node : graph.nodes) {
    const AttributeRecord* value = node.qualifiedType() == "Constant" ? node.attribute("value") : nullptr;
    for (const std::string& name : node.outputs)
      define(name, &node, value && value->tensor ? &*value->tensor : nullptr);
  }
}

Definition NameIndex::find(std::string_view name) const {
  if (const auto found = definitions_.find(name); found != definitions_.end()) return found->second;
  return outer_ != nullptr ? outer_->find(name) : Definition();
}

}  // namespace onnxfit::onnx
