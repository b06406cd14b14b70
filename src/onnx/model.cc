#include "onnx/model.h"

#include <algorithm>
#include <array>
#include <unordered_set>
#include <utility>

#include "base/error.h"

namespace onnxfit::onnx {
namespace {

// The code of each DType, in the order of that enumeration.
constexpr std::array<int, 13> kDTypeCodes = {9, 3, 5, 6, 7, 2, 4, 12, 13, 10, 16, 1, 11};

}  // namespace

std::optional<DType> dtypeOfCode(int64_t code) {
  const auto* found = std::ranges::find(kDTypeCodes, code);
  return found == kDTypeCodes.end() ? std::nullopt : std::optional(static_cast<DType>(found - kDTypeCodes.begin()));
}

int codeOf(DType dtype) { return kDTypeCodes[static_cast<size_t>(dtype)]; }

AttributeRecord intAttribute(std::string name, int64_t value) {
  return {.name = std::move(name), .kind = AttributeRecord::kInt, .ints = {value}};
}

AttributeRecord intsAttribute(std::string name, Ints values) {
  return {.name = std::move(name), .kind = AttributeRecord::kInts, .ints = std::move(values)};
}

AttributeRecord realsAttribute(std::string name, std::vector<double> values) {
  return {.name = std::move(name), .kind = AttributeRecord::kFloats, .reals = std::move(values)};
}

AttributeRecord textsAttribute(std::string name, Names values) {
  return {.name = std::move(name), .kind = AttributeRecord::kTexts, .texts = std::move(values)};
}

const AttributeRecord* NodeRecord::attribute(std::string_view attributeName) const {
  const auto found = std::ranges::find(attributes, attributeName, &AttributeRecord::name);
  return found == attributes.end() ? nullptr : &*found;
}

int64_t NodeRecord::integer(std::string_view attributeName, int64_t fallback) const {
  const AttributeRecord* found = attribute(attributeName);
  if (found == nullptr) return fallback;
  if (found->ints.size() != 1) reject("attribute \"{}\" must be one integer", attributeName);
  return found->ints[0];
}

bool NodeRecord::is(std::initializer_list<std::string_view> types) const {
  return std::ranges::find(types, type) != types.end();
}

std::string NodeRecord::qualifiedType() const { return domain.empty() ? type : domain + "." + type; }

std::string NodeRecord::describe() const {
  constexpr size_t kLongestShown = 512;  // Every primitive that the node lowers to keeps a copy.
  const std::string& shown = name.empty() && !outputs.empty() ? outputs[0] : name;
  return fmt::format("{} \"{}\"", type, std::string_view(shown).substr(0, kLongestShown));
}

Names NodeRecord::usedNames() const {
  Names names = inputs;
  std::erase(names, "");
  for (const AttributeRecord& attribute : attributes) {
    if (!attribute.graph) continue;
    Names inside = attribute.graph->outputNames();
    for (const NodeRecord& node : attribute.graph->nodes) std::ranges::move(node.usedNames(), back_inserter(inside));
    const std::set<std::string> local = attribute.graph->definedNames();
    std::ranges::copy_if(inside, back_inserter(names), [&](const std::string& used) { return !local.contains(used); });
  }
  return names;
}

void NodeRecord::editSubgraphs(const std::function<void(GraphRecord&)>& edit) {
  for (AttributeRecord& attribute : attributes) {
    if (!attribute.graph) continue;
    const auto copy = std::make_shared<GraphRecord>(*attribute.graph);
    edit(*copy);
    attribute.graph = copy;
  }
}

std::string ValueRecord::describeShape() const {
  if (!shape) return "[...]";
  std::string text;
  for (const Dimension& dim : *shape) {
    text += (text.empty() ? "" : ",") + (dim.size ? std::to_string(*dim.size) : dim.name.empty() ? "?" : dim.name);
  }
  return "[" + text + "]";
}

std::vector<ValueRecord> GraphRecord::requiredInputs() const {
  std::unordered_set<std::string_view> stored;
  for (const TensorRecord& initializer : initializers) stored.insert(initializer.name);
  std::vector<ValueRecord> required;
  std::ranges::copy_if(inputs, back_inserter(required),
                       [&](const ValueRecord& input) { return !stored.contains(input.name); });
  return required;
}

Names GraphRecord::outputNames() const {
  Names names;
  for (const ValueRecord& output : outputs) names.push_back(output.name);
  return names;
}

std::set<std::string> GraphRecord::definedNames() const {
  std::set<std::string> names;
  for (const ValueRecord& input : inputs) names.insert(input.name);
  for (const TensorRecord& initializer : initializers) names.insert(initializer.name);
  for (const NodeRecord& node : nodes) names.insert(node.outputs.begin(), node.outputs.end());
  names.erase("");
  return names;
}

const NodeRecord* GraphRecord::producerOf(const std::string& name) const {
  const auto found =
      std::ranges::find_if(nodes, [&](const NodeRecord& node) { return std::ranges::count(node.outputs, name) > 0; });
  return found == nodes.end() || name.empty() ? nullptr : &*found;
}

std::vector<bool> GraphRecord::nodesNeededFor(const Names& names) const {
  std::unordered_set<std::string> wanted(names.begin(), names.end());
  std::vector<bool> needed(nodes.size());
  for (int64_t i = std::ssize(nodes) - 1; i >= 0; --i) {
    needed[i] = std::ranges::any_of(nodes[i].outputs, [&](const std::string& name) { return wanted.contains(name); });
    if (!needed[i]) continue;
    for (std::string& name : nodes[i].usedNames()) wanted.insert(std::move(name));
  }
  return needed;
}

const TensorRecord* GraphRecord::storedTensor(const std::string& name) const {
  const auto initializer = std::ranges::find(initializers, name, &TensorRecord::name);
  if (initializer != initializers.end()) return &*initializer;
  const NodeRecord* node = producerOf(name);
  const AttributeRecord* value = node && node->qualifiedType() == "Constant" ? node->attribute("value") : nullptr;
  return value && value->tensor ? &*value->tensor : nullptr;
}

TensorRecord* GraphRecord::storedTensor(const std::string& name) {
  return const_cast<TensorRecord*>(std::as_const(*this).storedTensor(name));
}

const FunctionRecord* Model::functionCalledBy(const NodeRecord& node) const {
  const auto found = std::ranges::find_if(functions, [&](const FunctionRecord& function) {
    return function.name == node.type && function.domain == node.domain && function.overload == node.overload;
  });
  return found == functions.end() ? nullptr : &*found;
}

}  // namespace onnxfit::onnx
