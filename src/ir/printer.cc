#include <atomic>
#include <cstdlib>
#include "base/error.h"

#include "base/file.h"
#include "ir/text.h"

namespace onnxfit {
namespace {

template <class Items, class Format>
std::string commaList(const Items& items, Format format) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + format(item);
  return text;
}

std::string valueName(Value value) { return fmt::format("%{}", value.id()); }

std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (char c : text) quoted += c == '"' || c == '\\' ? std::string{'\\', c} : std::string{c};
  return quoted + '"';
}

std::string print(const Graph& graph, const std::string& indent);

struct AttributePrinter {
  std::string indent;

  std::string operator()(int64_t integer) const { return std::to_string(integer); }
  std::string operator()(const Ints& ints) const { return toString(ints); }
  std::string operator()(const std::string& text) const { return quote(text); }

  std::string operator()(double real) const {
    const std::string text = fmt::format("{}", real);
    return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
  }

  std::string operator()(const Tensor& tensor) const {
    const auto element = [&](int64_t i) {
      if (tensor.dtype() == DType::F32) return fmt::format("{}", static_cast<float>(tensor.real(i)));
      return isFloat(tensor.dtype()) ? fmt::format("{}", tensor.real(i)) : std::to_string(tensor.integer(i));
    };
    return fmt::format("{}({})", toString(tensor.type()), commaList(range(0, tensor.size()), element));
  }

  std::string operator()(const std::shared_ptr<const Graph>& body) const {
    return fmt::format("{{\n{}{}}}", print(*body, indent + "  "), indent);
  }
};

std::string print(const Graph& graph, const std::string& indent) {
  const auto attribute = [&](const Attributes::Entry& entry) {
    return entry.first + "=" + std::visit(AttributePrinter{indent}, entry.second);
  };
  std::string text;
  for (const Node* node : graph.nodes()) {
    text += fmt::format("{}{} = {}", indent, commaList(node->results(), valueName), nameOf(node->op));
    if (!node->operands.empty()) text += " " + commaList(node->operands, valueName);
    if (!node->attributes.entries().empty()) text += " {" + commaList(node->attributes.entries(), attribute) + "}";
    text += " : " + commaList(node->types, [](const TensorType& type) { return toString(type); }) + "\n";
  }
  for (const auto& [name, value] : graph.outputs) {
    text += fmt::format("{}output {} = {}\n", indent, quote(name), valueName(value));
  }
  for (const auto& [name, value] : graph.updates) {
    text += fmt::format("{}update {} = {}\n", indent, quote(name), valueName(value));
  }
  return text;
}

}  // namespace

std::string toText(const Graph& graph) { return print(graph, ""); }

void dump(const Graph& graph, std::string_view pass) {
  static std::atomic<int> count = 0;
  const char* folder = std::getenv("ONNXFIT_DUMP");
  if (folder == nullptr) return;
  AtomicFile file(fmt::format("{}/{:03}-{}.ir", folder, count++, pass));
  file.write(asBytes(toText(graph)));
  file.commit();
}

}  // namespace onnxfit
