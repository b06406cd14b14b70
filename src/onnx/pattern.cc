#include "onnx/pattern.h"

#include <algorithm>
#include <array>

#include "onnx/lowering.h"

namespace onnxfit::onnx {
namespace {

struct Found {
  std::string name;
  Scopes scopes;  ///< The last one defines it.
  const NodeRecord* node;
};

/// A number is the same in any dtype, so the search for one goes on through casts.
Found findDefinition(std::string name, Scopes scopes, bool throughCasts) {
  constexpr int kMostCopies = 16;  // No exporter leaves so many in a row, and each is a search of the graph.
  for (int copies = 0;; ++copies) {
    while (scopes.size() > 1 && !scopes.back()->definedNames().contains(name)) scopes.pop_back();
    const NodeRecord* node = scopes.back()->producerOf(name);
    const std::string type = node != nullptr && !node->inputs.empty() ? node->qualifiedType() : "";
    const bool isCopy = type == "Identity" || (throughCasts && (type == "Cast" || type == "CastLike"));
    if (!isCopy || copies == kMostCopies) return {name, scopes, node};
    name = node->inputs[0];
  }
}

bool isNumber(const Found& found, int64_t number) {
  const TensorRecord* stored = found.scopes.back()->storedTensor(found.name);
  if (stored == nullptr || !stored->unsupported.empty() || stored->value.size() == 0) return false;
  return std::ranges::all_of(stored->value.reals(), [&](double value) { return value == static_cast<double>(number); });
}

/// The nodes of a match are never lowered, so one with any other attribute must not match, or it would not be refused.
bool isUnderstood(const AttributeRecord& attribute) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"allowzero", "axes", "axis", "dtype", "else_branch", "end", "keepdims",
                                       "noop_with_empty_axes", "round_mode", "saturate", "start", "then_branch", "to"});
  return isAnnotation(attribute.name) || std::ranges::count(kNames, attribute.name) > 0;
}

bool isOperator(const Found& found, const Pattern& pattern, Captures& captures) {
  const NodeRecord* node = found.node;
  if (node == nullptr || node->qualifiedType() != pattern.name || node->outputs.size() != 1 ||
      !std::ranges::all_of(node->attributes, isUnderstood) || node->integer("axis", 0) != 0 ||
      (node->integer("keepdims", 1) != 0) != pattern.keepsAxes) {
    return false;
  }
  auto next = pattern.inputs.begin();
  const auto isNext = [&](const std::string& tensor, const Scopes& scopes) {
    return next != pattern.inputs.end() && matches(*next++, tensor, scopes, captures);
  };
  if (!std::ranges::all_of(node->inputs, [&](const std::string& input) { return isNext(input, found.scopes); })) {
    return false;
  }
  for (const char* name : {"then_branch", "else_branch"}) {
    const AttributeRecord* branch = node->attribute(name);
    if (branch == nullptr || !branch->graph) continue;
    Scopes inside = found.scopes;
    inside.push_back(branch->graph.get());
    if (branch->graph->outputs.size() != 1 || !isNext(branch->graph->outputs[0].name, inside)) return false;
  }
  if (const AttributeRecord* axes = node->attribute("axes")) {
    if (next == pattern.inputs.end() || next->kind != Pattern::Kind::Number) return false;
    if (axes->ints != Ints{next++->value}) return false;
  }
  return next == pattern.inputs.end();
}

}  // namespace

bool matches(const Pattern& pattern, const std::string& tensor, const Scopes& scopes, Captures& captures) {
  const Found found = findDefinition(tensor, scopes, pattern.kind == Pattern::Kind::Number);
  if (pattern.kind == Pattern::Kind::Number) return isNumber(found, pattern.value);
  if (pattern.kind == Pattern::Kind::Operator) return isOperator(found, pattern, captures);
  if (found.scopes.size() == 1) captures.try_emplace(pattern.name, found.name);
  return captures.contains(pattern.name) && captures.at(pattern.name) == found.name;
}

}  // namespace onnxfit::onnx
