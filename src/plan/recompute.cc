#include "plan/passes.h"

#include <algorithm>
#include <numeric>

#include "ir/barrier.h"
#include "ir/builder.h"
#include "ir/composites.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

/// The longest chain of operations from kept values to a cheap one: enough for a norm and a hard swish's gate.
constexpr int kLongestCheapChain = 5;
/// A value this many times smaller than a typical saved one is not worth recomputing.
constexpr int64_t kNegligibleShare = 16;

/// The size at which the values, from the smallest up, reach a tenth of all the bytes.
int64_t typicalSize(Ints sizes) {
  std::ranges::sort(sizes);
  int64_t rest = std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) / 10;
  const auto typical = std::ranges::find_if(sizes, [&](int64_t size) { return (rest -= size) < 0; });
  return typical == sizes.end() ? 0 : *typical;
}

/// Where the forward pass ends, and which of its values the rest of the step reads.
struct Passes {
  explicit Passes(const Graph& graph)
      : isForward(findAncestors(graph, {graph.roots().at(0)})), isSaved(graph.valueCount()) {
    // `dequantiseLate` computes these anew for each reader, so they are never held.
    const std::vector<bool> isNarrow = findNarrowWeights(graph);
    for (size_t id = 0; id < isNarrow.size(); ++id) isFree.push_back(isNarrow[id] || isLeaf(graph.nodes()[id]->op));
    Ints sizes;
    for (const Node* node : graph.nodes()) {
      if (isForward[node->id] || isView(node->op)) continue;
      for (Value operand : node->operands) {
        const Value storage = storageOf(operand);
        if (!isForward[storage.node().id] || isFree[storage.node().id]) continue;
        // Attention's masks are left out: they would dwarf the other sizes, and fusion keeps them from being stored.
        if (!isSaved[storage.id()] && !isAttention(node->op)) sizes.push_back(storage.type().bytes());
        isSaved[storage.id()] = true;
      }
    }
    negligibleBytes = typicalSize(std::move(sizes)) / kNegligibleShare;
  }

  bool isNegligible(Value value) const { return value.type().bytes() <= negligibleBytes; }

  std::vector<bool> isForward;  ///< By node id.
  std::vector<bool> isFree;     ///< By node id: it takes no memory of the step.
  std::vector<bool> isSaved;    ///< By value id.
  int64_t negligibleBytes = 0;
};

class Recomputer {
 public:
  /// `isDropped` is by value id.
  Recomputer(const Graph& graph, const Passes& passes, const std::vector<bool>& isDropped)
      : graph_(graph), passes_(passes), isDropped_(isDropped), again_(graph.valueCount()), copier_(graph, result_) {}

  Graph run() {
    for (const Node* node : graph_.nodes()) {
      if (passes_.isForward[node->id] || isView(node->op)) {
        copier_.copy(*node);
        continue;
      }
      Values operands;
      for (Value operand : node->operands) operands.push_back(isDropped(operand) ? again(operand) : copier_[operand]);
      copier_.bind(*node, result_.addLike(*node, operands).results());
    }
    copier_.copyRoots();
    return withoutDeadNodes(std::move(result_));
  }

 private:
  bool isDropped(Value value) const { return isDropped_[storageOf(value).id()]; }

  /// Without the barrier, the graph would merge the recomputed nodes with the originals.
  Value kept(Value value) const {
    const bool isSetting = passes_.isFree[storageOf(value).node().id] && storageOf(value).op() != Op::Input;
    return isSetting || value.op() == Op::Broadcast ? copier_[value] : behindBarrier(copier_[value]);
  }

  /// A recomputed batch norm or group norm reuses its statistics if they are kept, and can then fuse with its readers.
  Values repeat(const Node& node, const Values& operands) {
    const bool isGroupNorm =
        node.op == Op::LayerNorm && uniformValue(node.operands[1]) == 1 && uniformValue(node.operands[2]) == 0;
    if ((node.op != Op::BatchNorm && !isGroupNorm) || isDropped(node.result(1)) || isDropped(node.result(2))) {
      return result_.addLike(node, operands).results();
    }
    result_.setOrigin(node.origin);
    if (isGroupNorm) return {(operands[0] - copier_[node.result(1)]) * copier_[node.result(2)]};
    return {normaliseBatch(operands[0], operands[1], operands[2], copier_[node.result(1)], copier_[node.result(2)],
                           node.attributes.real("epsilon"))};
  }

  Value again(Value wanted) {
    for (Values pending = {wanted}; !pending.empty();) {
      const Node& node = pending.back().node();
      const auto isMissing = [&](Value operand) { return isDropped(operand) && !again_[operand.id()]; };
      if (const auto missing = std::ranges::find_if(node.operands, isMissing); missing != node.operands.end()) {
        pending.push_back(*missing);
        continue;
      }
      Values operands;
      for (Value operand : node.operands) operands.push_back(isDropped(operand) ? again_[operand.id()] : kept(operand));
      std::ranges::copy(repeat(node, operands), again_.begin() + node.firstValueId);
      pending.pop_back();
    }
    return again_[wanted.id()];
  }

  const Graph& graph_;
  const Passes& passes_;
  const std::vector<bool>& isDropped_;
  Values again_;  // By value id.
  Graph result_;
  GraphCopier copier_;
};

/// The forward nodes that compute something, with what it would cost to cut after each.
class Timeline {
 public:
  Timeline(const Graph& graph, const Passes& passes) : passes_(passes), lastRead_(graph.valueCount(), -1) {
    for (const Node* node : graph.nodes()) {
      if (!passes.isForward[node->id] || passes.isFree[node->id] || isView(node->op)) continue;
      for (Value operand : node->operands) lastRead_[storageOf(operand).id()] = std::ssize(nodes_);
      nodes_.push_back(node);
    }
    crossing_.resize(nodes_.size() + 1);
    savedBefore_ = {0};
    for (int64_t step = 0; step < std::ssize(nodes_); ++step) {
      savedBefore_.push_back(savedBefore_.back());
      for (Value result : nodes_[step]->results()) {
        if (passes.isSaved[result.id()]) savedBefore_.back() += result.type().bytes();
        crossing_[step] += result.type().bytes();
        crossing_[std::max(lastRead_[result.id()], step)] -= result.type().bytes();
      }
      crossing_[step + 1] += crossing_[step];
    }
  }

  int64_t savedBytes() const { return savedBefore_.back(); }

  /// For each value's id, whether it is dropped with segments that save at most about `budget` bytes each, and the
  /// bytes that are then held at the peak.
  std::pair<std::vector<bool>, int64_t> dropWithin(int64_t budget) const {
    std::vector<bool> isDropped(lastRead_.size());
    int64_t held = 0;
    int64_t peak = 0;
    int64_t first = 0;
    while (savedBytes() - savedBefore_[first] > budget) {
      const int64_t last = chooseCut(first, budget);
      peak = std::max(peak, held + savedBefore_[last + 1] - savedBefore_[first]);
      for (; first <= last; ++first) {
        for (Value result : nodes_[first]->results()) {
          const bool hasTravelled = isCollective(result.op()) || result.op() == Op::Place;
          const bool stays = lastRead_[result.id()] > last || passes_.isNegligible(result) || hasTravelled;
          isDropped[result.id()] = !stays;
          held += stays ? result.type().bytes() : 0;
        }
      }
    }
    return {isDropped, std::max(peak, held + savedBytes() - savedBefore_[first])};
  }

 private:
  /// The step after which the fewest bytes cross, once the segment is at least half full. Ties go to the latest.
  int64_t chooseCut(int64_t first, int64_t budget) const {
    const auto savedThrough = [&](int64_t step) { return savedBefore_[step + 1] - savedBefore_[first]; };
    int64_t best = first;
    while (2 * savedThrough(best) < budget) ++best;
    for (int64_t step = best; savedThrough(step) <= budget; ++step)
      best = crossing_[step] <= crossing_[best] ? step : best;
    return best;
  }

  const Passes& passes_;
  std::vector<const Node*> nodes_;
  Ints lastRead_;     // By value id: the last forward step that reads it.
  Ints crossing_;     // By step: the bytes that later forward steps read.
  Ints savedBefore_;  // By step.
};

}  // namespace

Graph recomputeCheapValues(const Graph& source) {
  const Graph graph = withoutDeadNodes(source);
  const Passes passes(graph);
  std::vector<bool> isDropped(graph.valueCount());
  std::vector<int> distance(graph.valueCount());
  for (const Node* node : graph.nodes()) {
    const Value value = node->result();
    const bool isNorm = node->op == Op::LayerNorm || node->op == Op::BatchNorm;
    if (!passes.isForward[node->id] || passes.isFree[node->id] || !(isElementwise(node->op) || isNorm)) continue;
    bool isCheap = !passes.isNegligible(value);
    for (Value operand : node->operands) {
      const Value from = storageOf(operand);
      distance[value.id()] = std::max(distance[value.id()], isDropped[from.id()] ? distance[from.id()] + 1 : 1);
      isCheap &= passes.isFree[from.node().id] || passes.isNegligible(from) || passes.isSaved[from.id()] ||
                 isDropped[from.id()];
    }
    isDropped[value.id()] = isCheap && distance[value.id()] <= kLongestCheapChain;
  }
  return Recomputer(graph, passes, isDropped).run();
}

Graph recomputeSegments(const Graph& source) {
  const Graph graph = withoutDeadNodes(source);
  const Passes passes(graph);
  const Timeline timeline(graph, passes);
  auto best = timeline.dropWithin(timeline.savedBytes());
  for (int64_t budget = timeline.savedBytes(); budget > passes.negligibleBytes; budget = budget * 7 / 8) {
    if (auto choice = timeline.dropWithin(budget); choice.second < best.second) best = std::move(choice);
  }
  return Recomputer(graph, passes, best.first).run();
}

}  // namespace onnxfit
