// Grouping goes in two rounds. First, a value that only one group reads joins that group and is never stored. Then a
// group merges with one that it reads, if either can move to the other's place in the order. Every group always has a
// place in an order that can run, so no merge can make a cycle. A value that several groups read is stored, unless it
// is a cheap function of one stored tensor: then each of them computes it again.
#include "passes/fusion_groups.h"

#include <algorithm>
#include <utility>

namespace onnxfit {
namespace {

/// Bounds the memory streams and registers of one kernel.
constexpr size_t kLargestGroup = 48;
/// This many cheap operations on a tile in the cache take about as long as fetching the tile from memory.
constexpr int kLongestRecomputation = 12;
constexpr int kNone = FusionGroups::kNone;

using Group = FusionGroups::Group;

const Node* findMember(const Group& group, Op op) {
  const auto found = std::ranges::find(group.members, op, &Node::op);
  return found == group.members.end() ? nullptr : *found;
}

bool isCheap(Op op) { return op == Op::Add || op == Op::Sub || op == Op::Mul || op == Op::Max || op == Op::Min; }

/// How a value follows, by cheap operations with broadcasts, from one tensor that is stored anyway.
struct Derivation {
  Value source;  ///< Null if the value has no such derivation.
  int operations = 0;
};

bool canShareKernel(const Group& a, const Group& b) {
  if (a.members.size() + b.members.size() > kLargestGroup) return false;
  const Node* sumA = findMember(a, Op::ReduceSum);
  const Node* sumB = findMember(b, Op::ReduceSum);
  if (sumA && sumB && sumA->attributes != sumB->attributes) return false;
  const auto countLeaders = [](const Group& group) {
    return std::ranges::count_if(group.members, leadsGroup, &Node::op);
  };
  const auto leaders = countLeaders(a) + countLeaders(b);
  return leaders == 0 || (leaders == 1 && !sumA && !sumB);
}

class Grouper {
 public:
  Grouper(const Graph& graph, const NodeTest& canFuse)
      : graph_(graph), users_(findUsers(graph)), fusible_(graph.nodes().size()), derivations_(fusible_.size()) {
    result_.groupOf.assign(fusible_.size(), kNone);
    result_.recomputed.resize(fusible_.size());
    for (const Node* node : graph.nodes()) {
      const bool rightKind = isElementwise(node->op) || node->op == Op::ReduceSum || node->op == Op::Conv ||
                             (node->op == Op::MatMul && node->types[0].rank() == 2);
      fusible_[node->id] = rightKind && canFuse(*node);
    }
    for (const Node* node : graph.nodes()) {
      if (fusible_[node->id] && isCheap(node->op)) derivations_[node->id] = derive(*node);
    }
  }

  FusionGroups run() {
    for (auto node = graph_.nodes().rbegin(); node != graph_.nodes().rend(); ++node) {
      if (fusible_[(*node)->id]) place(**node);
    }
    mergeWithOperands([](Op op) { return op != Op::ReduceSum && op != Op::Conv; });
    mergeSumsOfOneTensor();
    // Convolutions merge last: a group cannot have both sums and a convolution, and fusing the sums saves as much.
    mergeWithOperands([](Op op) { return op == Op::Conv; });
    return std::move(result_);
  }

 private:
  int groupOf(const Node* node) const { return node == nullptr ? kNone : result_.groupOf[node->id]; }
  int positionOf(const Node* node) const {
    return groupOf(node) == kNone ? node->id : result_.groups[groupOf(node)].position;
  }
  /// Whether the node can take its operands tile by tile from its own group.
  bool readsInTiles(const Node* node) const { return node && fusible_[node->id] && !leadsGroup(node->op); }
  /// A value with any other kind of reader is stored, however the groups turn out.
  bool isReadOnlyInTiles(Value value) const {
    return std::ranges::all_of(users_[value.id()], [&](const Node* user) { return readsInTiles(user); });
  }
  /// Views and recomputed nodes have no place of their own in the order.
  bool isTransparent(const Node* node) const { return isView(node->op) || result_.recomputed[node->id]; }

  Derivation derivationOf(Value value) const {
    if (derivations_[value.node().id].source) return derivations_[value.node().id];
    return fusible_[value.node().id] && isReadOnlyInTiles(value) ? Derivation() : Derivation{value};
  }

  Derivation derive(const Node& node) const {
    Derivation whole{.operations = 1};
    for (Value operand : node.operands) {
      if (operand.op() == Op::Broadcast) continue;
      const Derivation part = derivationOf(operand);
      if (!part.source || (whole.source && whole.source != part.source)) return {};
      whole = {part.source, whole.operations + part.operations};
    }
    return whole.operations <= kLongestRecomputation ? whole : Derivation();
  }

  bool isWorthRecomputing(const Node& node) const {
    return derivations_[node.id].source && isReadOnlyInTiles(node.result());
  }

  void place(const Node& node) {
    const std::vector<const Node*>& users = users_[node.firstValueId];
    int group = users.empty() || !isElementwise(node.op) ? kNone : groupOf(users[0]);
    const auto isInGroup = [&](const Node* user) { return readsInTiles(user) && groupOf(user) == group; };
    if (group == kNone || !std::ranges::all_of(users, isInGroup) ||
        result_.groups[group].members.size() == kLargestGroup) {
      if (isWorthRecomputing(node)) {
        result_.recomputed[node.id] = true;
        return;
      }
      group = static_cast<int>(result_.groups.size());
      result_.groups.push_back({{}, node.id});
    }
    result_.groupOf[node.id] = group;
    result_.groups[group].members.push_back(&node);
  }

  /// Whether everything that reads `node` runs after `position`, but for tile-wise reads inside groups a and b.
  bool isReadOnlyAfter(const Node* node, int position, int a, int b) const {
    return std::ranges::all_of(users_[node->firstValueId], [&](const Node* user) {
      if (user == nullptr) return true;
      if (isTransparent(user)) return isReadOnlyAfter(user, position, kNone, kNone);
      if (groupOf(user) == kNone || (groupOf(user) != a && groupOf(user) != b)) return positionOf(user) > position;
      return readsInTiles(user) && node->op != Op::ReduceSum;
    });
  }

  /// Whether everything that `node` reads is ready before `position`, but for tile-wise reads inside groups a and b.
  bool readsOnlyBefore(const Node* node, int position, int a, int b) const {
    return std::ranges::all_of(node->operands, [&](Value operand) {
      const Node* source = &operand.node();
      if (isLeaf(source->op)) return true;
      if (isTransparent(source)) return readsOnlyBefore(source, position, kNone, kNone);
      if (groupOf(source) == kNone || (groupOf(source) != a && groupOf(source) != b)) {
        return positionOf(source) < position;
      }
      return readsInTiles(node) && source->op != Op::ReduceSum;
    });
  }

  void tryMerge(int from, int to) {
    if (from == kNone || from == to) return;
    Group& producer = result_.groups[from];
    Group& consumer = result_.groups[to];
    if (!canShareKernel(producer, consumer)) return;
    const auto canSink = [&](const Node* node) { return isReadOnlyAfter(node, consumer.position, from, to); };
    const auto canRise = [&](const Node* node) { return readsOnlyBefore(node, producer.position, from, to); };
    if (!std::ranges::all_of(producer.members, canSink)) {
      if (!std::ranges::all_of(consumer.members, canRise)) return;
      consumer.position = producer.position;
    }
    for (const Node* member : producer.members) {
      result_.groupOf[member->id] = to;
      consumer.members.push_back(member);
    }
    producer.members.clear();
  }

  void mergeWithOperands(bool (*isWanted)(Op)) {
    for (const Node* node : graph_.nodes()) {
      if (groupOf(node) == kNone || !readsInTiles(node)) continue;
      for (Value operand : node->operands) {
        if (isWanted(operand.op())) tryMerge(groupOf(&operand.node()), groupOf(node));
      }
    }
  }

  /// Sums over one tensor, such as a mean and a variance, share one pass over memory though neither reads the other.
  void mergeSumsOfOneTensor() {
    std::vector<const Node*> lastSumOf(graph_.valueCount());
    for (const Node* node : graph_.nodes()) {
      if (node->op != Op::ReduceSum || groupOf(node) == kNone) continue;
      const Value source = derivationOf(node->operands[0]).source;
      if (source) tryMerge(groupOf(std::exchange(lastSumOf[source.id()], node)), groupOf(node));
    }
  }

  const Graph& graph_;
  std::vector<std::vector<const Node*>> users_;
  std::vector<bool> fusible_;
  std::vector<Derivation> derivations_;  // By node id.
  FusionGroups result_;
};

}  // namespace

FusionGroups findFusionGroups(const Graph& graph, const NodeTest& canFuse) { return Grouper(graph, canFuse).run(); }

}  // namespace onnxfit
