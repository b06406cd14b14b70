#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>

#include "base/error.h"
#include "support.h"

namespace onnxfit {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  /// Reads statements up to a closing brace or the end of the text.
  Graph graph() {
    Graph graph;
    Scope scope;
    while (peek(/*acrossLines=*/true) != '\0' && peek() != '}') {
      if (peek() == '%') {
        node(graph, scope);
        continue;
      }
      const std::string keyword = word();
      if (keyword != "output" && keyword != "update") complain("a node, \"output\" or \"update\"");
      std::string name = quoted();
      expect('=');
      (keyword == "output" ? graph.outputs : graph.updates).push_back({std::move(name), use(scope)});
    }
    return graph;
  }

  void expect(char symbol) {
    if (!accept(symbol)) complain(symbol == '\0' ? "the end" : std::string{'\'', symbol, '\''});
  }

 private:
  using Scope = std::map<std::string, Value>;

  [[noreturn]] void complain(std::string_view expected) const {
    reject("line {}: expected {}", std::ranges::count(text_.substr(0, position_), '\n') + 1, expected);
  }

  char current() const { return position_ < text_.size() ? text_[position_] : '\0'; }

  char peek(bool acrossLines = false) {
    while (current() == ' ' || (acrossLines && current() == '\n')) ++position_;
    return current();
  }

  bool accept(char symbol) {
    if (peek() != symbol) return false;
    ++position_;
    return true;
  }

  template <class Read>
  auto commaList(Read read) {
    std::vector items{read()};
    while (accept(',')) items.push_back(read());
    return items;
  }

  std::string word() {
    std::string word;
    for (char c = peek(); std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '.' || c == '-' || c == '+';
         c = current()) {
      word += text_[position_++];
    }
    if (word.empty()) complain("a name or a number");
    return word;
  }

  std::string quoted() {
    expect('"');
    std::string text;
    for (; current() != '"' && current() != '\0'; ++position_) {
      if (current() == '\\') ++position_;
      text += current();
    }
    expect('"');
    return text;
  }

  template <class Number>
  Number number(const std::string& word) const {
    Number value{};
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    if (error != std::errc() || end != word.data() + word.size()) complain("a number");
    return value;
  }

  Ints ints() {
    expect('[');
    Ints values = peek() == ']' ? Ints() : commaList([&] { return number<int64_t>(word()); });
    expect(']');
    return values;
  }

  TensorType type(const std::string& dtypeName) {
    const std::optional<DType> dtype = dtypeWithShortName(dtypeName);
    if (!dtype) complain("a dtype");
    return {*dtype, ints()};
  }

  Tensor tensor(const TensorType& type) {
    Tensor tensor(type);
    expect('(');
    for (int64_t i = 0; i < tensor.size(); ++i) {
      if (i > 0) expect(',');
      isFloat(type.dtype) ? tensor.setReal(i, number<double>(word())) : tensor.setInteger(i, number<int64_t>(word()));
    }
    expect(')');
    return tensor;
  }

  Attribute attribute() {
    if (peek() == '"') return quoted();
    if (peek() == '[') return ints();
    if (accept('{')) {
      auto body = std::make_shared<const Graph>(graph());
      expect('}');
      return body;
    }
    const std::string first = word();
    if (peek() == '[') return tensor(type(first));
    if (first.find_first_of(".en") != std::string::npos) return number<double>(first);
    return number<int64_t>(first);
  }

  Attributes attributes() {
    Attributes attributes;
    if (!accept('{')) return attributes;
    do {
      const std::string name = word();
      expect('=');
      attributes.set(name, attribute());
    } while (accept(','));
    expect('}');
    return attributes;
  }

  std::string valueName() {
    expect('%');
    return word();
  }

  Value use(const Scope& scope) {
    const auto found = scope.find(valueName());
    if (found == scope.end()) complain("a value that is defined above");
    return found->second;
  }

  void node(Graph& graph, Scope& scope) {
    const std::vector<std::string> names = commaList([&] { return valueName(); });
    expect('=');
    const std::optional<Op> op = opNamed(word());
    if (!op) complain("a primitive");
    const Values operands = peek() == '%' ? commaList([&] { return use(scope); }) : Values();
    Attributes given = attributes();
    const Types types = accept(':') ? commaList([&] { return type(word()); }) : Types();
    const Node& node = graph.add(*op, operands, std::move(given), types);
    if (!types.empty() && types != node.types) complain("the type " + toString(node.types[0]));
    if (names.size() != node.types.size()) complain(fmt::format("{} results", node.types.size()));
    for (size_t i = 0; i < names.size(); ++i) scope[names[i]] = node.result(i);
  }

  std::string_view text_;
  size_t position_ = 0;
};

}  // namespace

Graph parseGraph(std::string_view text) {
  Parser parser(text);
  Graph graph = parser.graph();
  parser.expect('\0');
  return graph;
}

}  // namespace onnxfit
