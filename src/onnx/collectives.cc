#include "onnx/collectives.h"

#include <algorithm>

namespace onnxfit::onnx {
namespace {

bool isCollective(const NodeRecord& node) {
  return (node.domain == "ai.graphcore" && node.type.starts_with("Replicated")) ||
         (node.domain == "ai.onnxfit" && node.type.starts_with("Multi"));
}

bool hasCollective(const GraphRecord& graph) {
  const auto holdsOne = [](const AttributeRecord& each) { return each.graph && hasCollective(*each.graph); };
  return std::ranges::any_of(graph.nodes, [&](const NodeRecord& node) {
    return isCollective(node) || std::ranges::any_of(node.attributes, holdsOne);
  });
}

}  // namespace

bool usesCollectives(const Model& model) {
  return hasCollective(model.graph) || std::ranges::any_of(model.functions, hasCollective, &FunctionRecord::body);
}

}  // namespace onnxfit::onnx
