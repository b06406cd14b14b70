#include "model/lora_nodes.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace onnxfit {
namespace {

using onnx::GraphRecord;
using onnx::NodeRecord;

/// A layer, and its targets: one for the whole weight, or one for each of some parts.
struct AdaptedLayer {
  /// A branch beside the layer costs far less. But a fused operator keeps its product to itself, and a mask applies to
  /// the factors' product.
  bool changesWeight() const { return layer.isInsideAttention || targets[0]->keepsZeros; }
  std::string nameOf(std::string_view step) const { return fmt::format("{}/lora/{}", layer.output, step); }
  /// The layer as it stands among the new nodes.
  LinearLayer rewired() const {
    LinearLayer result = layer;
    (changesWeight() ? result.operand : result.output) = nameOf(changesWeight() ? "weight" : "base");
    return result;
  }

  LinearLayer layer;
  std::vector<const LoraTarget*> targets;
};

class AdaptedLayers {
 public:
  explicit AdaptedLayers(const LoraTargets& targets) {
    for (const LoraTarget& target : targets) {
      for (const LinearLayer& layer : target.layers) {
        AdaptedLayer& entry = entries_.try_emplace({layer.output, layer.operand}, AdaptedLayer{layer}).first->second;
        // The branches of an If may use the same names.
        if (std::ranges::count(entry.targets, &target) == 0) entry.targets.push_back(&target);
      }
    }
    for (const auto& [key, entry] : entries_) rewired_[{entry.rewired().output, entry.rewired().operand}] = &entry;
  }

  const AdaptedLayer* findOriginal(const NodeRecord& node) const {
    return entries_.contains(keyOf(node)) ? &entries_.at(keyOf(node)) : nullptr;
  }
  const AdaptedLayer* findRewired(const NodeRecord& node) const {
    return rewired_.contains(keyOf(node)) ? rewired_.at(keyOf(node)) : nullptr;
  }

 private:
  using Key = std::pair<std::string, std::string>;
  static Key keyOf(const NodeRecord& node) {
    return node.outputs.empty() || node.inputs.size() < 2 ? Key() : Key(node.outputs[0], node.inputs[1]);
  }

  std::map<Key, AdaptedLayer> entries_;
  std::map<Key, const AdaptedLayer*> rewired_;
};

/// Appends one layer's nodes to a graph.
class NodeWriter {
 public:
  NodeWriter(const AdaptedLayer& adapted, int64_t opset, std::vector<NodeRecord>& nodes)
      : adapted_(adapted), layer_(adapted.layer), opset_(opset), nodes_(nodes) {}

  /// x W + scale (x A') B'
  void writeBranch(NodeRecord base, double scale) {
    base.outputs[0] = adapted_.rewired().output;
    nodes_.push_back(base);
    const std::string x = base.integer("transA", 0) != 0 ? add("input", "Transpose", {base.inputs[0]}) : base.inputs[0];
    const onnx::AttributeRecord* alpha = base.attribute("alpha");
    if (alpha != nullptr && !alpha->reals.empty()) scale *= alpha->reals[0];
    const std::string narrow = scaled(add("down", "MatMul", {x, add("A", "Transpose", {down()})}), scale);
    add("sum", "Add", {base.outputs[0], add("up", "MatMul", {narrow, add("B", "Transpose", {up()})})});
    nodes_.back().outputs = {layer_.output};
  }

  /// x (W + scale A' B'), with the zeros of a pruned W left as they are
  void writeChangedWeight(NodeRecord base, double scale) {
    std::string left = scaled(up(), scale);
    std::string right = down();
    if (base.integer("transB", 0) == 0) {
      std::swap(left, right);
      left = add("A", "Transpose", {left});
      right = add("B", "Transpose", {right});
    }
    std::string change = add("change", "MatMul", {left, right});
    if (adapted_.targets[0]->keepsZeros) {
      const std::string zero = constant("zero", Tensor::scalar(layer_.dtype, 0));
      change = add("masked", "Where", {add("pruned", "Equal", {layer_.operand, zero}), zero, change});
    }
    base.inputs[1] = add("weight", "Add", {layer_.operand, change});
    nodes_.push_back(std::move(base));
  }

 private:
  std::string add(std::string_view step, const char* type, onnx::Names inputs,
                  std::vector<onnx::AttributeRecord> attributes = {}) {
    std::string name = adapted_.nameOf(step);
    nodes_.push_back({.name = name,
                      .type = type,
                      .inputs = std::move(inputs),
                      .outputs = {name},
                      .attributes = std::move(attributes)});
    return name;
  }

  std::string constant(std::string_view step, const Tensor& value) {
    const onnx::TensorRecord record{.value = value, .edited = true};
    return add(step, "Constant", {}, {{.name = "value", .kind = onnx::AttributeRecord::kTensor, .tensor = record}});
  }

  std::string integers(const std::string& step, const Ints& values) {
    return constant(step, Tensor::ofInts({DType::I64, {std::ssize(values)}}, values));
  }

  std::string scaled(const std::string& x, double scale) {
    return scale == 1 ? x : add("scaled", "Mul", {x, constant("scale", Tensor::scalar(layer_.dtype, scale))});
  }

  std::string joined(std::string_view step, const onnx::Names& factors, int64_t axis) {
    return factors.size() == 1 ? factors[0] : add(step, "Concat", factors, {onnx::intAttribute("axis", axis)});
  }

  /// The factors of several parts, side by side, are those of one change of a higher rank.
  std::string down() {
    onnx::Names factors;
    for (const LoraTarget* target : adapted_.targets) factors.push_back(target->downName());
    return joined("all_A", factors, 0);
  }

  std::string up() {
    onnx::Names factors;
    for (const LoraTarget* target : adapted_.targets) {
      factors.push_back(target->part ? withAllRows(target->upName(), *target->part) : target->upName());
    }
    return joined("all_B", factors, 1);
  }

  /// A part's B, with zeros for the layer's other outputs.
  std::string withAllRows(const std::string& factor, const QkvPart& part) {
    constexpr int64_t kPadsAsInputSince = 11;
    const auto step = [&](std::string_view word) { return fmt::format("{}/{}", part.role, word); };
    const Ints pads = {0, part.first, 0, 0, layer_.outputWidth / part.groups - part.first - part.width, 0};
    const std::string runs =
        add(step("runs"), "Reshape", {factor, integers(step("runs_shape"), {part.groups, part.width, -1})});
    const std::string padded = opset_ >= kPadsAsInputSince
                                   ? add(step("padded"), "Pad", {runs, integers(step("pads"), pads)})
                                   : add(step("padded"), "Pad", {runs}, {onnx::intsAttribute("pads", pads)});
    return add(step("rows"), "Reshape", {padded, integers(step("rows_shape"), {layer_.outputWidth, -1})});
  }

  const AdaptedLayer& adapted_;
  const LinearLayer& layer_;
  int64_t opset_;
  std::vector<NodeRecord>& nodes_;
};

}  // namespace

void editGraphs(GraphRecord& graph, const std::function<void(GraphRecord&)>& edit) {
  for (NodeRecord& node : graph.nodes) node.editSubgraphs([&](GraphRecord& body) { editGraphs(body, edit); });
  edit(graph);
}

void addLoraNodes(onnx::Model& model, const LoraTargets& targets, double scale) {
  const AdaptedLayers layers(targets);
  editGraphs(model.graph, [&](GraphRecord& graph) {
    for (NodeRecord& node : std::exchange(graph.nodes, {})) {
      const AdaptedLayer* adapted = layers.findOriginal(node);
      if (adapted == nullptr) {
        graph.nodes.push_back(std::move(node));
      } else if (adapted->changesWeight()) {
        NodeWriter(*adapted, model.opset(), graph.nodes).writeChangedWeight(std::move(node), scale);
      } else {
        NodeWriter(*adapted, model.opset(), graph.nodes).writeBranch(std::move(node), scale);
      }
    }
  });
}

void removeLoraNodes(onnx::Model& model, const LoraTargets& targets) {
  const AdaptedLayers layers(targets);
  editGraphs(model.graph, [&](GraphRecord& graph) {
    std::set<std::string> prefixes;
    for (NodeRecord& node : graph.nodes) {
      const AdaptedLayer* adapted = layers.findRewired(node);
      if (adapted == nullptr) continue;
      node.outputs[0] = adapted->layer.output;
      node.inputs[1] = adapted->layer.operand;
      prefixes.insert(adapted->nameOf(""));
    }
    std::erase_if(graph.nodes, [&](const NodeRecord& node) {
      const size_t at = node.name.rfind("/lora/");
      return at != std::string::npos && prefixes.contains(node.name.substr(0, at) + "/lora/");
    });
  });
}

}  // namespace onnxfit
