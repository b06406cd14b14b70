#include "model/dropout.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "model/head.h"
#include "onnx/editor.h"
#include "onnx/inlining.h"
#include "onnx/operators/heads.h"

namespace onnxfit {
namespace {

using onnx::GraphRecord;
using onnx::NodeRecord;

bool isProduct(const NodeRecord& node) {
  return node.is({"MatMul", "Gemm", "Einsum", "FusedMatMul", "MatMulNBits", "MatMulBnb4"}) && node.inputs.size() >= 2;
}

bool isFusedAttention(const NodeRecord& node) {
  return node.is({"Attention", "MultiHeadAttention", "GroupQueryAttention"});
}

onnx::AttributeRecord ratioAttribute(std::string name, double ratio) {
  return {.name = std::move(name), .kind = onnx::AttributeRecord::kFloat, .reals = {ratio}};
}

/// ONNX Runtime's fusions of a residual sum and a norm take the branch's bias as an input of their own.
std::optional<size_t> fusedBiasPosition(const NodeRecord& node) {
  if (node.type == "SkipLayerNormalization") return 4;
  if (node.type == "SkipSimplifiedLayerNormalization") return 3;
  return std::nullopt;
}

/// Where dropout belongs: on an input of a node, or inside a fused attention node.
struct Place {
  enum class Kind { Attention, Residual, Head };

  Kind kind;
  const NodeRecord* reader;
  size_t position;
  bool hasDropout;
};

/// Follows the data through the nodes that an output needs, and notes the places on its way.
class Survey {
 public:
  Survey(const GraphRecord& graph, const std::string& output) {
    for (const onnx::ValueRecord& input : graph.requiredInputs()) data_[input.name] = {.origin = input.name};
    const NodeRecord* lastLayer = findLastLayer(onnx::NameIndex(graph).find(output));
    const std::vector<bool> needed = graph.nodesNeededFor({output});
    for (size_t i = 0; i < needed.size(); ++i) {
      const NodeRecord& node = graph.nodes[i];
      if (!needed[i] || !readsData(node)) continue;
      for (const size_t position : {0, 1}) {
        if (isAttentionWeights(node, position)) addPlace(Place::Kind::Attention, node, position);
        if (isResidualBranch(node, position)) addPlace(Place::Kind::Residual, node, position);
      }
      if (&node == lastLayer) addPlace(Place::Kind::Head, node, 0);
      if (isFusedAttention(node)) places_.push_back({Place::Kind::Attention, &node, 0, false});
      traceOutputs(node);
    }
  }

  /// In the order of their readers.
  const std::vector<Place>& places() const { return places_; }

 private:
  /// Where a tensor that depends on the data comes from, but for moving, masking, scaling and shifting it.
  struct Trace {
    std::string origin;
    const NodeRecord* producer = nullptr;  ///< Of `origin`. Null for an input.
    bool hasDropout = false;               ///< On the way from there.
  };

  bool isData(const std::string& name) const { return data_.contains(name); }

  bool readsData(const NodeRecord& node) const {
    return !node.is({"Shape", "Size"}) &&
           std::ranges::any_of(node.usedNames(), [&](const std::string& name) { return isData(name); });
  }

  /// Of a node's operands at `first` and after it, the one that is data, unless the other is too.
  const std::string* onlyData(const NodeRecord& node, size_t first) const {
    if (node.inputs.size() < first + 2 || isData(node.inputs[first]) == isData(node.inputs[first + 1])) return nullptr;
    return &node.inputs[isData(node.inputs[first]) ? first : first + 1];
  }

  /// The operand that a node only moves, masks, scales or shifts, if any.
  const std::string* passedOperand(const NodeRecord& node) const {
    if (node.is({"Add", "Mul", "Div"})) return onlyData(node, 0);
    if (node.type == "Where") return onlyData(node, 1);
    const bool moves = node.is({"Identity", "Dropout", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze",
                                "Transpose", "Expand", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"});
    return moves && !node.inputs.empty() && isData(node.inputs[0]) ? node.inputs.data() : nullptr;
  }

  void traceOutputs(const NodeRecord& node) {
    const std::string* passed = passedOperand(node);
    for (const std::string& name : node.outputs) {
      if (name.empty()) continue;
      Trace trace = passed != nullptr ? data_.at(*passed) : Trace{name, &node};
      trace.hasDropout |= node.type == "Dropout";
      data_[name] = std::move(trace);
    }
  }

  /// The node that made one of two operands, if both are data.
  const NodeRecord* producerInPair(const NodeRecord& node, size_t position) const {
    const bool isPair = node.inputs.size() >= 2 && isData(node.inputs[0]) && isData(node.inputs[1]);
    return isPair ? data_.at(node.inputs[position]).producer : nullptr;
  }

  bool isAttentionWeights(const NodeRecord& node, size_t position) const {
    const NodeRecord* producer = isProduct(node) ? producerInPair(node, position) : nullptr;
    return producer != nullptr && producer->is({"Softmax", "BiasSoftmax"});
  }

  bool isResidualBranch(const NodeRecord& node, size_t position) const {
    const bool isSum = node.is({"Add", "Sum"}) || fusedBiasPosition(node);
    const NodeRecord* layer = isSum ? producerInPair(node, position) : nullptr;
    const std::string* features = layer != nullptr && isProduct(*layer) ? onlyData(*layer, 0) : nullptr;
    return features != nullptr && descendsWithoutConvolution(*features, data_.at(node.inputs[1 - position]));
  }

  bool descendsWithoutConvolution(const std::string& name, const Trace& ancestor) const {
    onnx::Names pending = {name};
    std::set<const NodeRecord*> seen;
    while (!pending.empty()) {
      const auto found = data_.find(pending.back());
      pending.pop_back();
      if (found == data_.end()) continue;
      if (found->second.origin == ancestor.origin) return true;
      const NodeRecord* node = found->second.producer;
      if (node == nullptr || node->is({"Conv", "ConvTranspose"}) || !seen.insert(node).second) continue;
      std::ranges::move(node->usedNames(), back_inserter(pending));
    }
    return false;
  }

  void addPlace(Place::Kind kind, const NodeRecord& reader, size_t position) {
    const auto found = data_.find(reader.inputs[position]);
    if (found != data_.end()) places_.push_back({kind, &reader, position, found->second.hasDropout});
  }

  std::unordered_map<std::string, Trace> data_;
  std::vector<Place> places_;
};

/// Appends a Dropout node to the graph, for a `reader` that is yet to follow. Other readers keep the whole tensor.
void dropOperand(onnx::Editor& editor, NodeRecord& reader, size_t position, double ratio) {
  std::string& operand = reader.inputs[position];
  const size_t bias = fusedBiasPosition(reader).value_or(reader.inputs.size());
  if (bias < reader.inputs.size() && !reader.inputs[bias].empty()) {
    operand = editor.addNode(operand + "/bias", "Add", {operand, reader.inputs[bias]});
    reader.inputs[bias].clear();
  }
  operand = editor.addNode(operand + "/dropout", "Dropout", {operand}, {ratioAttribute("ratio", ratio)});
}

std::string describe(const Survey& survey, double ratio) {
  const auto added = [&](Place::Kind kind) {
    return std::ranges::count_if(survey.places(),
                                 [&](const Place& place) { return place.kind == kind && !place.hasDropout; });
  };
  std::string text = fmt::format(
      "Added dropout of {} for training: {} on attention weights, {} on residual branches, {} before the head.", ratio,
      added(Place::Kind::Attention), added(Place::Kind::Residual), added(Place::Kind::Head));
  if (const int64_t kept = std::ranges::count(survey.places(), true, &Place::hasDropout); kept > 0) {
    text += fmt::format(" Left as they are: {} with a Dropout node already.", kept);
  }
  return text;
}

}  // namespace

onnx::Model withDropout(const onnx::Model& model, const std::string& output, double ratio,
                        const std::function<void(const std::string&)>& notice) {
  if (ratio == 0) return model;
  const onnx::Model inlined = onnx::withCallsInlined(model);
  const Survey survey(inlined.graph, output);
  notice(describe(survey, ratio));

  onnx::Model copy = inlined;
  onnx::Editor editor(copy);
  copy.graph.nodes.clear();
  for (const NodeRecord& original : inlined.graph.nodes) {
    NodeRecord node = original;
    for (const Place& place : survey.places()) {
      if (place.reader != &original || place.hasDropout) continue;
      if (isFusedAttention(node)) {
        node.attributes.push_back(ratioAttribute(onnx::kAttentionDropout, ratio));
      } else {
        dropOperand(editor, node, place.position, ratio);
      }
    }
    copy.graph.nodes.push_back(std::move(node));
  }
  return copy;
}

}  // namespace onnxfit
