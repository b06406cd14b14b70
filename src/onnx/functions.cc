#include "onnx/functions.h"

#include <algorithm>

namespace onnxfit::onnx {
namespace {

const AttributeRecord* argument(const FunctionRecord& function, const NodeRecord& call, const std::string& name) {
  if (const AttributeRecord* given = call.attribute(name)) return given;
  const auto fallback = std::ranges::find(function.defaults, name, &AttributeRecord::name);
  return fallback == function.defaults.end() ? nullptr : &*fallback;
}

GraphRecord substituted(GraphRecord graph, const FunctionRecord& function, const NodeRecord& call) {
  for (NodeRecord& node : graph.nodes) {
    std::vector<AttributeRecord> attributes;
    for (AttributeRecord& attribute : node.attributes) {
      if (attribute.reference.empty()) {
        if (attribute.graph) {
          attribute.graph = std::make_shared<GraphRecord>(substituted(*attribute.graph, function, call));
        }
        attributes.push_back(std::move(attribute));
      } else if (const AttributeRecord* value = argument(function, call, attribute.reference)) {
        attributes.push_back(*value);
        attributes.back().name = attribute.name;
      }
    }
    node.attributes = std::move(attributes);
  }
  return graph;
}

}  // namespace

GraphRecord bodyOfCall(const FunctionRecord& function, const NodeRecord& call) {
  return substituted(function.body, function, call);
}

std::string uniqueName(const NodeRecord& node) {
  const auto named = std::ranges::find_if_not(node.outputs, &std::string::empty);
  return named == node.outputs.end() ? "" : *named;
}

}  // namespace onnxfit::onnx
