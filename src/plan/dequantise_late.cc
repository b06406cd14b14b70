#include "plan/passes.h"

#include <algorithm>
#include <map>

#include "ir/barrier.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

/// What a node's results are computed from. Of several kinds, the one that is listed later counts.
enum class Source { Weights, QuantisedWeights, Data };

/// A State, or the whole of a sharded one.
bool isWeight(const Node& node) {
  const auto isState = [](Value operand) { return storageOf(operand).op() == Op::State; };
  return node.op == Op::State || (node.op == Op::AllGather && std::ranges::all_of(node.operands, isState));
}

/// A moment in bfloat16 is not one: it has a new value in each step.
bool isNarrow(const Node& weight) {
  const DType dtype = weight.types[0].dtype;
  if (dtype == DType::Bool || byteSize(dtype) > 2) return false;
  if (weight.op != Op::State) return true;
  return std::ranges::count(weight.graph->updates, weight.attributes.text("name"), &NamedValue::name) == 0;
}

/// By node id.
std::vector<Source> findSources(const Graph& graph) {
  std::vector<Source> sources(graph.nodes().size(), Source::Weights);
  for (const Node* node : graph.nodes()) {
    Source& source = sources[node->id];
    if (isWeight(*node)) {
      source = isNarrow(*node) ? Source::QuantisedWeights : Source::Weights;
    } else if (node->op == Op::Input || isCollective(node->op)) {
      source = Source::Data;
    } else {
      for (Value operand : node->operands) source = std::max(source, sources[operand.node().id]);
    }
  }
  return sources;
}

class Expander {
 public:
  explicit Expander(const Graph& graph) : graph_(graph), sources_(findSources(graph)), copier_(graph, result_) {}

  Graph run() {
    for (const Node* node : graph_.nodes()) {
      Values operands = copier_[node->operands];
      repeated_.clear();
      for (size_t i = 0; i < operands.size() && sources_[node->id] == Source::Data; ++i) {
        if (isExpanded(node->operands[i])) operands[i] = repeat(node->operands[i]);
      }
      copier_.bind(*node, result_.addLike(*node, operands).results());
    }
    copier_.copyRoots();
    return withoutDeadNodes(std::move(result_));
  }

 private:
  bool isExpanded(Value value) const {
    return sources_[value.node().id] == Source::QuantisedWeights && !isWeight(storageOf(value).node());
  }

  /// Each repetition is behind one more barrier, or the graph would merge its nodes with the earlier ones.
  Value repeat(Value value) {
    if (repeated_.contains(value.id())) return repeated_[value.id()];
    if (isWeight(value.node())) {
      Value& last = barriers_.try_emplace(value.id(), copier_[value]).first->second;
      return repeated_[value.id()] = last = behindBarrier(last);
    }
    Values operands;
    for (Value operand : value.node().operands) operands.push_back(repeat(operand));
    return repeated_[value.id()] = result_.addLike(value.node(), operands).result(value.index());
  }

  const Graph& graph_;
  std::vector<Source> sources_;
  Graph result_;
  GraphCopier copier_;
  std::map<int, Value> repeated_;  // By value id, for the current node.
  std::map<int, Value> barriers_;  // By value id.
};

}  // namespace

std::vector<bool> findNarrowWeights(const Graph& graph) {
  std::vector<bool> flags;
  for (const Source source : findSources(graph)) flags.push_back(source == Source::QuantisedWeights);
  return flags;
}

Graph dequantiseLate(const Graph& graph) { return Expander(graph).run(); }

}  // namespace onnxfit
