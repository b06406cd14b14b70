#include "onnx/expansion.h"

#include <algorithm>

#include "base/error.h"
#include "onnx/name_index.h"

namespace onnxfit::onnx {
namespace {

constexpr const char* kMicrosoft = "com.microsoft";

/// Writes the parts that stand for one node.
class Parts {
 public:
  Parts(const NodeRecord& node, const NameIndex& scope, int64_t opset) : node_(node), scope_(scope), opset_(opset) {}

  const NodeRecord& node() const { return node_; }
  /// Empty if it is left out.
  std::string input(size_t position) const { return position < node_.inputs.size() ? node_.inputs[position] : ""; }

  std::string add(std::string type, Names inputs, std::vector<AttributeRecord> attributes = {}) {
    while (!inputs.empty() && inputs.back().empty()) inputs.pop_back();
    std::string name = freshName();
    nodes_.push_back({.name = name,
                      .type = std::move(type),
                      .inputs = std::move(inputs),
                      .outputs = {name},
                      .attributes = std::move(attributes)});
    return name;
  }

  /// The float operator. It has the node's name and attributes, but for those that only concern the quantised form.
  std::string compute(const std::string& qualifiedType, Names inputs) {
    const size_t dot = qualifiedType.rfind('.');
    std::vector<AttributeRecord> attributes = node_.attributes;
    std::erase_if(attributes, [](const auto& each) { return each.name == "channels_last" || each.name == "opset"; });
    std::string result = add(qualifiedType.substr(dot + 1), std::move(inputs), std::move(attributes));
    last().name = node_.name;
    last().modulePath = node_.modulePath;
    last().domain = dot == std::string::npos ? "" : qualifiedType.substr(0, dot);
    return result;
  }

  /// `axis` is the one along which the scale would lie, if it had several numbers.
  std::string dequantise(const std::string& x, const std::string& scale, const std::string& zero,
                         std::optional<int64_t> axis = {}) {
    constexpr int64_t kAxisSince = 13;
    if (x.empty()) return "";
    if (!axis || isOneNumber(scope_.find(scale))) return add("DequantizeLinear", {x, scale, zero});
    std::string result = add("DequantizeLinear", {x, scale, zero}, {intAttribute("axis", *axis)});
    if (opset_ < kAxisSince) last().domain = kMicrosoft;
    return result;
  }

  /// An input that its scale and its zero point follow.
  std::string real(size_t position, std::optional<int64_t> axis = {}) {
    return dequantise(input(position), input(position + 1), input(position + 2), axis);
  }

  /// The int32 bias of a product of the inputs at 0 and 3.
  std::string bias(size_t position, int64_t axis) {
    if (input(position).empty()) return "";
    const bool isPerTensor = isOneNumber(scope_.find(input(4)));
    return dequantise(input(position), add("Mul", {input(1), input(4)}), "",
                      isPerTensor ? std::nullopt : std::optional(axis));
  }

  /// Ends in integers again, with the scale and the zero point at `position`. Without a zero point, the result has the
  /// first input's type.
  void quantise(const std::string& y, size_t position) {
    const std::string zero = input(position + 1);
    if (!zero.empty()) return void(add("QuantizeLinear", {y, input(position), zero}));
    const TensorRecord nought{.value = Tensor::scalar(DType::I8, 0), .edited = true};
    const std::string number =
        add("Constant", {}, {{.name = "value", .kind = AttributeRecord::kTensor, .tensor = nought}});
    add("QuantizeLinear", {y, input(position), add("CastLike", {number, input(0)})});
  }

  /// Applies `operate` to an image with its channels first, wherever the node has them.
  std::string onImage(const std::string& x, bool hasChannelsLast,
                      const std::function<std::string(const std::string&)>& operate) {
    if (!hasChannelsLast) return operate(x);
    const AttributeRecord* window = node_.attribute("kernel_shape");
    const int64_t rank = window != nullptr ? std::ssize(window->ints) + 2 : 4;
    const Ints order = joined({0, rank - 1}, range(1, rank - 1));
    const std::string y = operate(add("Transpose", {x}, {intsAttribute("perm", order)}));
    return add("Transpose", {y}, {intsAttribute("perm", inversePermutation(order))});
  }

  std::string freshName() {
    std::string name;
    while (name.empty() || scope_.find(name).scope != nullptr) name = fmt::format("{}/{}", node_.outputs[0], names_++);
    return name;
  }

  NodeRecord& last() { return nodes_.back(); }

  std::vector<NodeRecord> finish() {
    last().outputs = node_.outputs;
    return std::move(nodes_);
  }

  static bool isOneNumber(const Definition& scale) {
    return scale.stored != nullptr ? scale.stored->value.size() == 1 : scale.is({"DynamicQuantizeLinear"});
  }

 private:
  const NodeRecord& node_;
  const NameIndex& scope_;
  int64_t opset_;
  std::vector<NodeRecord> nodes_;
  int names_ = 0;
};

bool hasChannelsLast(const Parts& parts) { return parts.node().integer("channels_last", 0) != 0; }
/// "Add", for QLinearAdd.
std::string floatType(const Parts& parts) { return parts.node().type.substr(std::string_view("QLinear").size()); }

void expandUnary(Parts& p) {
  const auto operate = [&](const std::string& x) { return p.compute(floatType(p), {x}); };
  p.quantise(p.onImage(p.real(0), hasChannelsLast(p), operate), 3);
}

void expandBinary(Parts& p) { p.quantise(p.compute(floatType(p), {p.real(0), p.real(3)}), 6); }
void expandMatMul(Parts& p) { p.quantise(p.compute("MatMul", {p.real(0, -2), p.real(3, -1)}), 6); }
void expandWhere(Parts& p) { p.quantise(p.compute("Where", {p.input(0), p.real(1), p.real(4)}), 7); }

void expandConv(Parts& p) {
  const auto convolve = [&](const std::string& x) { return p.compute("Conv", {x, p.real(3, 0), p.bias(8, 0)}); };
  p.quantise(p.onImage(p.real(0), hasChannelsLast(p), convolve), 6);
}

void expandConcat(Parts& p) {
  Names operands;
  for (size_t position = 2; position < p.node().inputs.size(); position += 3) operands.push_back(p.real(position));
  p.quantise(p.compute("Concat", operands), 0);
}

// Its bias joins the integer sums, so alpha applies to it too.
void expandGemm(Parts& p) {
  const std::string y =
      p.compute("Gemm", {p.real(0), p.real(3, p.node().integer("transB", 0) != 0 ? 0 : 1), p.bias(6, -1)});
  if (const AttributeRecord* alpha = p.node().attribute("alpha"))
    p.last().attributes.push_back({.name = "beta", .kind = AttributeRecord::kFloat, .reals = alpha->reals});
  if (!p.input(7).empty()) p.quantise(y, 7);
}

void expandMaxPool(Parts& p) {
  p.onImage(p.input(0), true, [&](const std::string& x) { return p.compute("MaxPool", {x}); });
}

void addBias(Parts& p, const std::string& y, size_t position) {
  if (!p.input(position).empty()) p.add("Add", {y, p.input(position)});
}

void expandMatMulToFloat(Parts& p) {
  const Names factors = {p.dequantise(p.input(0), p.input(2), p.input(4), -2),
                         p.dequantise(p.input(1), p.input(3), p.input(5), -1)};
  addBias(p, p.compute("MatMul", factors), 6);
}

void expandDynamicMatMul(Parts& p) {
  const Names rounded = {p.add("DynamicQuantizeLinear", {p.input(0)}), p.freshName(), p.freshName()};
  p.last().outputs = rounded;
  addBias(p, p.compute("MatMul", {p.add("DequantizeLinear", rounded), p.real(1, -1)}), 4);
}

void expandAttention(Parts& p) {
  p.compute("com.microsoft.Attention",
            {p.dequantise(p.input(0), p.input(3), p.input(6)), p.dequantise(p.input(1), p.input(4), p.input(7), 1),
             p.input(2), p.input(5), p.input(8)});
}

void expandEmbedding(Parts& p) {
  Names inputs = {p.input(0), p.input(1)};
  for (size_t i = 2; i < 7; ++i) inputs.push_back(p.dequantise(p.input(i), p.input(i + 6), p.input(i + 11)));
  inputs.push_back(p.input(7));
  p.compute("com.microsoft.EmbedLayerNormalization", inputs);
}

// Its weights are those of LSTM transposed, with a scale for each direction, or for each of its columns.
void expandLstm(Parts& p) {
  Names inputs;
  for (size_t i = 0; i < 8; ++i) inputs.push_back(p.input(i));
  for (const size_t i : {1, 2}) {
    const std::string weights = p.add("DequantizeLinear", {p.input(i), p.input(2 * i + 6), p.input(2 * i + 7)},
                                      {intsAttribute(kScaleAxes, {0, 2})});
    inputs[i] = p.add("Transpose", {weights}, {intsAttribute("perm", {0, 2, 1})});
  }
  p.compute("LSTM", inputs);
  p.last().attributes.push_back(intAttribute(kRoundsOperands, 1));
}

const std::map<std::string, void (*)(Parts&)>& expansions() {
  static const std::map<std::string, void (*)(Parts&)> kAll = {
      {"QLinearConv", expandConv},
      {"QLinearMatMul", expandMatMul},
      {"com.microsoft.DynamicQuantizeLSTM", expandLstm},
      {"com.microsoft.DynamicQuantizeMatMul", expandDynamicMatMul},
      {"com.microsoft.MatMulIntegerToFloat", expandMatMulToFloat},
      {"com.microsoft.NhwcMaxPool", expandMaxPool},
      {"com.microsoft.QAttention", expandAttention},
      {"com.microsoft.QEmbedLayerNormalization", expandEmbedding},
      {"com.microsoft.QGemm", expandGemm},
      {"com.microsoft.QLinearAdd", expandBinary},
      {"com.microsoft.QLinearAveragePool", expandUnary},
      {"com.microsoft.QLinearConcat", expandConcat},
      {"com.microsoft.QLinearConv", expandConv},
      {"com.microsoft.QLinearGlobalAveragePool", expandUnary},
      {"com.microsoft.QLinearLeakyRelu", expandUnary},
      {"com.microsoft.QLinearMul", expandBinary},
      {"com.microsoft.QLinearReduceMean", expandUnary},
      {"com.microsoft.QLinearSigmoid", expandUnary},
      {"com.microsoft.QLinearSoftmax", expandUnary},
      {"com.microsoft.QLinearWhere", expandWhere},
  };
  return kAll;
}

/// MatMulInteger or ConvInteger, a Cast, and the multiplications by both operands' scales.
struct ScaledProduct {
  std::vector<const NodeRecord*> earlier;  ///< All but the last multiplication. The product is the first.
  std::array<Definition, 2> scales;
};

bool scales(const Definition& scale, const Definition& levels) {
  if (levels.is({"DynamicQuantizeLinear"})) return scale.node == levels.node;
  return levels.is({"QuantizeLinear"}) && levels.operand(1).name == scale.name;
}

std::optional<ScaledProduct> findScaledProduct(const NodeRecord& last, const NameIndex& scope) {
  if (last.qualifiedType() != "Mul" || last.inputs.size() != 2) return std::nullopt;
  ScaledProduct found;
  std::vector<Definition> factors = {scope.find(last.inputs[0]), scope.find(last.inputs[1])};
  const auto inner = std::ranges::find_if(factors, [](const Definition& each) { return each.is({"Mul"}); });
  if (inner == factors.end()) return std::nullopt;
  const Definition pair = std::exchange(*inner, inner->operand(0));
  factors.push_back(pair.operand(1));
  const auto sums = std::ranges::find_if(factors, [](const Definition& each) {
    return each.is({"Cast"}) && each.operand(0).is({"MatMulInteger", "ConvInteger"});
  });
  if (sums == factors.end()) return std::nullopt;
  const Definition product = sums->operand(0);
  found.earlier = {product.node, sums->node, pair.node};
  factors.erase(sums);
  found.scales = {factors[0], factors[1]};
  if (scales(factors[1], product.operand(0)) || scales(factors[0], product.operand(1)) ||
      (!scales(factors[0], product.operand(0)) && !Parts::isOneNumber(factors[0])))
    std::swap(found.scales[0], found.scales[1]);
  const Definition right = found.scales[1];
  const bool isPerColumn = product.is({"MatMulInteger"}) && right.stored != nullptr && right.stored->value.rank() == 1;
  const bool isHere = product.scope == &scope && pair.scope == &scope;
  if (!isHere || !Parts::isOneNumber(found.scales[0]) || !(isPerColumn || Parts::isOneNumber(right)))
    return std::nullopt;
  return found;
}

/// The parts carry the product's name, and the last multiplication's outputs.
std::vector<NodeRecord> expandScaled(const ScaledProduct& scaled, const NodeRecord& last, const NameIndex& scope,
                                     int64_t opset) {
  NodeRecord product = *scaled.earlier[0];
  product.outputs = last.outputs;
  const bool isConv = product.type == "ConvInteger";
  Parts p(product, scope, opset);
  p.compute(isConv ? "Conv" : "MatMul", {p.dequantise(p.input(0), std::string(scaled.scales[0].name), p.input(2)),
                                         p.dequantise(p.input(1), std::string(scaled.scales[1].name), p.input(3), -1)});
  return p.finish();
}

void expandIn(GraphRecord& graph, const NameIndex* outer, int64_t opset) {
  const NameIndex scope(graph, outer);
  std::vector<std::vector<NodeRecord>> replacements(graph.nodes.size());
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const NodeRecord& node = graph.nodes[i];
    replacements[i] = {node};
    replacements[i][0].editSubgraphs([&](GraphRecord& body) { expandIn(body, &scope, opset); });
    if (node.outputs.empty()) continue;
    const auto expansion = std::make_shared<Expansion>(Expansion{node});
    std::vector<NodeRecord*> members;
    if (const auto form = expansions().find(node.qualifiedType()); form != expansions().end()) {
      Parts parts(node, scope, opset);
      form->second(parts);
      replacements[i] = parts.finish();
    } else if (const std::optional<ScaledProduct> scaled = findScaledProduct(node, scope)) {
      for (const NodeRecord* earlier : scaled->earlier) {
        NodeRecord& own = replacements[earlier - graph.nodes.data()].back();
        if (!own.expansion) members.push_back(&own);  // Two products may share their scales' product.
      }
      replacements[i] = expandScaled(*scaled, node, scope, opset);
    } else {
      continue;
    }
    for (NodeRecord& part : replacements[i]) members.push_back(&part);
    for (NodeRecord* member : members) {
      member->placeInExpansion = expansion->parts.size();
      expansion->parts.push_back(*member);
      member->expansion = expansion;
    }
  }
  graph.nodes.clear();
  for (std::vector<NodeRecord>& nodes : replacements) std::ranges::move(nodes, back_inserter(graph.nodes));
}

bool hasQuantisedOperators(const GraphRecord& graph) {
  return std::ranges::any_of(graph.nodes, [](const NodeRecord& node) {
    const auto holdsOne = [](const AttributeRecord& each) { return each.graph && hasQuantisedOperators(*each.graph); };
    return node.is({"MatMulInteger", "ConvInteger"}) || expansions().contains(node.qualifiedType()) ||
           std::ranges::any_of(node.attributes, holdsOne);
  });
}

}  // namespace

void expandQuantisedOperators(Model& model) {
  if (hasQuantisedOperators(model.graph)) expandIn(model.graph, nullptr, model.opset());
  for (FunctionRecord& function : model.functions) {
    if (hasQuantisedOperators(function.body)) expandIn(function.body, nullptr, model.opset());
  }
}

Names expandedOperators() { return keysOf(expansions()); }

}  // namespace onnxfit::onnx
