#include "ir/plugin.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <filesystem>

#include "base/error.h"
#include "ir/builder.h"

namespace onnxfit {
namespace {

/// Keeps the ONNX node's attributes apart from the primitive's own.
constexpr std::string_view kSettingPrefix = "set_";

const onnxfit_operator& definitionOf(const Attributes& attributes) {
  return *std::bit_cast<const onnxfit_operator*>(attributes.integer("operator"));
}

std::vector<onnxfit_attribute> settingsIn(const Attributes& attributes) {
  std::vector<onnxfit_attribute> settings;
  for (const auto& [key, value] : attributes.entries()) {
    if (!key.starts_with(kSettingPrefix)) continue;
    onnxfit_attribute& setting = settings.emplace_back(onnxfit_attribute{key.c_str() + kSettingPrefix.size()});
    if (const auto* text = std::get_if<std::string>(&value)) setting.text = text->c_str();
    if (const auto* numbers = std::get_if<Tensor>(&value)) {
      setting.count = numbers->size();
      setting.numbers = reinterpret_cast<const double*>(numbers->data());
    }
  }
  return settings;
}

std::vector<onnxfit_array> arraysLike(const Values& values) {
  std::vector<onnxfit_array> arrays;
  for (const Value value : values)
    arrays.push_back({"", nameOf(value.dtype()).data(), value.shape().size(), value.shape().data(), nullptr});
  return arrays;
}

TensorType checkedType(const onnxfit_type& type) {
  const std::optional<DType> dtype = dtypeWithName(type.dtype != nullptr ? type.dtype : "");
  if (!dtype || type.rank > ONNXFIT_MOST_AXES) reject("the plugin's shape rule gave no valid type for an output");
  return {*dtype, Shape(type.shape, type.shape + type.rank)};
}

}  // namespace

PluginOperators loadPlugins(const std::vector<std::string>& paths) {
  PluginOperators operators;
  for (const std::string& path : paths) {
    if (path.empty()) reject("--plugin needs the path of a shared library");
    // Without a folder, the name would be looked for among the system's libraries.
    void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) reject("--plugin {} did not load: {}", path, dlerror());
    const auto list = reinterpret_cast<decltype(&onnxfit_operators_1)>(dlsym(library, "onnxfit_operators_1"));
    if (list == nullptr) reject("--plugin {} does not define onnxfit_operators_1. See <onnxfit/c.h>.", path);
    size_t count = 0;
    const onnxfit_operator* first = list(&count);
    for (const onnxfit_operator& each : std::span(first, first != nullptr ? count : 0)) {
      if (each.domain == nullptr || *each.domain == 0 || each.type == nullptr || each.infer == nullptr ||
          each.forward == nullptr)
        reject("--plugin {}: each operator needs a domain of its own, a type, `infer` and `forward`", path);
      const auto [place, isNew] = operators.emplace(fmt::format("{}.{}", each.domain, each.type), &each);
      if (place->second != &each) reject("--plugin {}: {} is defined twice", path, place->first);
    }
  }
  return operators;
}

Values applyPlugin(const onnxfit_operator& definition, const Values& inputs, size_t outputs,
                   const Attributes& settings) {
  Attributes attributes = {{"operator", std::bit_cast<int64_t>(&definition)}, {"inputs", std::ssize(inputs)}};
  for (const auto& [name, value] : settings.entries()) attributes.set(std::string(kSettingPrefix) + name, value);
  if (outputs == 0 || std::ranges::max(inputs, {}, &Value::rank).rank() > ONNXFIT_MOST_AXES)
    reject("a plugin's operator needs an output, and takes tensors of at most {} axes", ONNXFIT_MOST_AXES);
  const std::vector<onnxfit_attribute> listed = settingsIn(attributes);
  const std::vector<onnxfit_array> arrays = arraysLike(inputs);
  const onnxfit_node node = {listed.size(), listed.data(), arrays.size(), arrays.data(), outputs, nullptr};
  std::vector<onnxfit_type> inferred(outputs);
  if (const char* complaint = definition.infer(&node, inferred.data())) reject("its plugin refuses it: {}", complaint);

  const int64_t axes =
      std::min<int64_t>(std::min<size_t>(definition.independent_axes, ONNXFIT_MOST_AXES), inputs[0].rank());
  Types types;
  for (const onnxfit_type& type : inferred) {
    types.push_back(checkedType(type));
    if (types.back().rank() < axes || sublist(types.back().shape, 0, axes) != sublist(inputs[0].shape(), 0, axes))
      reject("its plugin calls {} axes independent, but an output differs from the first input on them", axes);
  }
  attributes.set("independent", axes);
  return inputs[0].graph().add(Op::Custom, inputs, attributes, types).results();
}

Values pluginGradients(const Node& node, const Values& dResults) {
  if (definitionOf(node.attributes).backward == nullptr)
    reject("{}: its plugin has no `backward`. Add one, or --freeze all the weights in front of it.", node.origin);
  Values operands = node.operands;
  std::ranges::copy(node.results(), back_inserter(operands));
  for (size_t i = 0; i < dResults.size(); ++i)
    operands.push_back(dResults[i] ? dResults[i] : fullLike(node.result(i), 0));
  Types types;
  for (const Value operand : node.operands) types.push_back(operand.type());
  return node.graph->add(Op::CustomGrad, operands, node.attributes, types).results();
}

Ints independentAxesOf(const Node& node) { return range(0, node.attributes.integer("independent")); }

PluginCall::PluginCall(const Node& node)
    : node_(node), attributes_(settingsIn(node.attributes)), arrays_(arraysLike(node.operands)) {
  std::ranges::copy(arraysLike(node.results()), back_inserter(arrays_));
}

void PluginCall::run(std::byte* const* tensors) {
  for (size_t i = 0; i < arrays_.size(); ++i) arrays_[i].data = tensors[i];
  const size_t operands = node_.operands.size();
  for (size_t i = 0; i < node_.types.size(); ++i)
    std::fill_n(tensors[operands + i], node_.types[i].bytes(), std::byte{0});
  const auto inputs = static_cast<size_t>(node_.attributes.integer("inputs"));
  const size_t outputs = node_.op == Op::Custom ? node_.types.size() : (operands - inputs) / 2;
  const onnxfit_node seen = {attributes_.size(), attributes_.data(), inputs, arrays_.data(), outputs, &arrays_[inputs]};
  const onnxfit_operator& definition = definitionOf(node_.attributes);
  const char* complaint = node_.op == Op::Custom
                              ? definition.forward(&seen)
                              : definition.backward(&seen, &arrays_[inputs + outputs], &arrays_[operands]);
  if (complaint != nullptr) reject("{}: its plugin failed: {}", node_.origin, complaint);
}

}  // namespace onnxfit
