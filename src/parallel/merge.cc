#include "parallel/merge.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "ir/collective.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

struct Bucket {
  std::vector<const Node*> members;
  int followers = 0;
  int64_t bytes = 0;
  int64_t turn = -1;
};

bool hasTurn(const Node& node) { return isCollective(node.op) && node.attributes.has("turn"); }
Ints dueOf(const Node* node) { return node->attributes.has("due") ? node->attributes.ints("due") : Ints{node->id}; }

/// The collectives that one merging looks at, and what must come before each node.
class Participants {
 public:
  Participants(const Graph& graph, const std::optional<Grouping>& only) : previous_(graph.nodes().size()), only_(only) {
    const Node* lastWithTurn = nullptr;
    for (const Node* node : graph.nodes()) {
      if (has(*node)) nodes_.push_back(node);
      if (hasTurn(*node)) previous_[node->id] = std::exchange(lastWithTurn, node);
    }
    std::ranges::sort(nodes_, {}, dueOf);
  }

  const std::vector<const Node*>& byDue() const { return nodes_; }
  bool has(const Node& node) const {
    return hasTurn(node) || (isCollective(node.op) && (!only_ || Collective::of(node).grouping == *only_));
  }

  /// The nodes that must precede `node`: those of its operands, and the collective whose turn is before its own.
  std::vector<const Node*> sourcesOf(const Node& node) const {
    std::vector<const Node*> sources;
    if (previous_[node.id] != nullptr) sources.push_back(previous_[node.id]);
    for (Value operand : node.operands) sources.push_back(&operand.node());
    return sources;
  }

  bool canShareBucket(const Node& a, const Node& b) const {
    const auto canShare = [&](const Node& node) { return !hasTurn(node) && (!only_ || node.types[0].rank() == 0); };
    return canShare(a) && canShare(b) && a.types[0].dtype == b.types[0].dtype && Collective::of(a) == Collective::of(b);
  }

 private:
  std::vector<const Node*> nodes_;
  std::vector<const Node*> previous_;  // By node id.
  std::optional<Grouping> only_;
};

/// For each node, the longest chain of collectives that depends on it.
std::vector<int> countFollowers(const Graph& graph, const Participants& collectives) {
  std::vector<int> followers(graph.nodes().size());
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    const int chain = followers[(*node)->id] + (collectives.has(**node) ? 1 : 0);
    for (const Node* source : collectives.sourcesOf(**node))
      followers[source->id] = std::max(followers[source->id], chain);
  }
  return followers;
}

/// No other collective depends on, say, the loss's all-reduce. So instead of travelling alone, it may take on the
/// follower count of a bucket that starts after its operand is ready, and join that. It never delays a collective that
/// needs no earlier one, such as the count of the labels, because the backward pass waits for that collective.
void findCompany(const Graph& graph, const Participants& collectives, std::vector<int>& followers) {
  constexpr int kNone = std::numeric_limits<int>::max();
  std::vector<int> fewestBefore(graph.nodes().size(), kNone);
  for (const Node* node : graph.nodes()) {
    for (const Node* source : collectives.sourcesOf(*node)) {
      fewestBefore[node->id] =
          std::min(fewestBefore[node->id], (collectives.has(*source) ? followers : fewestBefore)[source->id]);
    }
  }
  for (const Node* node : collectives.byDue()) {
    if (followers[node->id] > 0) continue;
    int fewest = fewestBefore[node->id];
    for (const Node* other : collectives.byDue()) {
      const bool canWait = followers[other->id] == 0 || fewestBefore[other->id] != kNone;
      if (other != node && canWait && collectives.canShareBucket(*node, *other)) {
        fewest = std::min(fewest, followers[other->id]);
      }
    }
    if (fewest < fewestBefore[node->id]) followers[node->id] = fewest;
  }
}

/// Every update waits for the gate, the loss's sum, so it goes with the first bucket of gradients. A later gate would
/// keep gradients in memory. An earlier one would part the loss from the backward pass, which may share its chunks.
void addGate(std::vector<Bucket>& buckets, const Bucket& gate, const Participants& collectives, int64_t bucketBytes) {
  const Node& loss = *gate.members[0];
  const auto first = std::ranges::find_if(buckets, [&](const Bucket& bucket) {
    const Node& last = *bucket.members.back();
    const bool reduces = last.op == Op::AllReduce || last.op == Op::ReduceScatter;
    const auto isTensor = [](const Node* member) { return wholeType(*member, 0).rank() > 0; };
    return reduces && !hasTurn(last) && dueOf(&last) > dueOf(&loss) && std::ranges::any_of(bucket.members, isTensor);
  });
  if (first == buckets.end() || first->followers != gate.followers || first->bytes + gate.bytes > bucketBytes ||
      !collectives.canShareBucket(*first->members[0], loss)) {
    buckets.insert(first, gate);
    return;
  }
  first->members.push_back(&loss);
  first->bytes += gate.bytes;
}

/// Returns the buckets in the order in which their last members are due.
std::vector<Bucket> fillBuckets(const Graph& graph, const Participants& collectives, int64_t bucketBytes) {
  std::vector<int> followers = countFollowers(graph, collectives);
  findCompany(graph, collectives, followers);
  std::vector<Bucket> buckets;
  std::optional<Bucket> gate;
  for (const Node* node : collectives.byDue()) {
    if (node->attributes.has("gate")) {
      gate = {{node}, followers[node->id], wholeBytes(*node)};
      continue;
    }
    const auto latest = std::find_if(buckets.rbegin(), buckets.rend(), [&](const Bucket& bucket) {
      return bucket.followers == followers[node->id] && collectives.canShareBucket(*bucket.members[0], *node);
    });
    const bool fits = latest != buckets.rend() && bucketBytes > 0 && latest->bytes + wholeBytes(*node) <= bucketBytes;
    Bucket& bucket = fits ? *latest : buckets.emplace_back(Bucket{.followers = followers[node->id]});
    bucket.members.push_back(node);
    bucket.bytes += wholeBytes(*node);
  }
  std::ranges::sort(buckets, {}, [](const Bucket& bucket) { return dueOf(bucket.members.back()); });
  if (gate) addGate(buckets, *gate, collectives, bucketBytes);
  return buckets;
}

class Merger {
 public:
  Merger(const Graph& graph, int64_t bucketBytes, const std::optional<Grouping>& only)
      : graph_(graph),
        isLastMerging_(!only),
        collectives_(graph, only),
        buckets_(fillBuckets(graph, collectives_, bucketBytes)),
        bucketOf_(graph.nodes().size()),
        copier_(graph, merged_) {
    for (Bucket& bucket : buckets_) {
      for (const Node* member : bucket.members) bucketOf_[member->id] = &bucket;
    }
  }

  Graph run() {
    const std::vector<const Bucket*> inTurn = assignTurns();
    std::vector<bool> isEmitted(graph_.nodes().size());
    // The buckets stand in the order of their turns, so that a pass that respects the graph's order respects those.
    auto nextBucket = inTurn.begin();
    for (const Node* node : graph_.nodes()) {
      while (!isEmitted[node->id]) {
        for (const Node* next : withSources(bucketOf_[node->id] ? (*nextBucket++)->members[0] : node, isEmitted)) {
          bucketOf_[next->id] ? emit(*bucketOf_[next->id]) : static_cast<void>(copier_.copy(*next));
        }
      }
    }
    copier_.copyRoots();
    return std::move(merged_);
  }

 private:
  std::vector<const Node*> groupOf(const Node* node) const {
    return bucketOf_[node->id] != nullptr ? bucketOf_[node->id]->members : std::vector{node};
  }

  /// `last`, after all the nodes that it needs. Skips those that are `isDone`, marks the rest. A bucket counts once.
  std::vector<const Node*> withSources(const Node* last, std::vector<bool>& isDone) const {
    std::vector<const Node*> order;
    for (std::vector pending = {last}; !pending.empty();) {
      const Node* node = pending.back();
      const size_t waiting = pending.size();
      for (const Node* member : isDone[node->id] ? std::vector<const Node*>() : groupOf(node)) {
        for (const Node* source : collectives_.sourcesOf(*member)) {
          if (!isDone[source->id]) pending.push_back(source);
        }
      }
      if (pending.size() > waiting) {
        std::reverse(pending.begin() + static_cast<int64_t>(waiting), pending.end());
        continue;
      }
      pending.pop_back();
      if (!isDone[node->id]) order.push_back(node);
      for (const Node* member : groupOf(node)) isDone[member->id] = true;
    }
    return order;
  }

  std::vector<const Bucket*> assignTurns() {
    std::vector<bool> isSeen(graph_.nodes().size());
    std::vector<const Bucket*> inTurn;
    for (const Bucket& bucket : buckets_) {
      std::vector<Bucket*> needed;
      for (const Node* node : withSources(bucket.members[0], isSeen)) {
        if (bucketOf_[node->id] != nullptr) needed.push_back(bucketOf_[node->id]);
      }
      std::ranges::sort(needed, {}, [](const Bucket* each) { return std::pair(-each->followers, each); });
      for (Bucket* each : needed) {
        each->turn = std::ssize(inTurn);
        inTurn.push_back(each);
      }
    }
    return inTurn;
  }

  void emit(const Bucket& bucket) {
    Values operands;
    Types types;
    for (const Node* member : bucket.members) {
      std::ranges::copy(copier_[member->operands], std::back_inserter(operands));
      std::ranges::copy(member->types, std::back_inserter(types));
    }
    const Node& first = *bucket.members[0];
    Attributes attributes = isPointToPoint(first.op) ? Attributes{{"peer", first.attributes.integer("peer")}}
                                                     : Collective::of(first).attributes();
    if (!isLastMerging_) attributes.set("due", dueOf(bucket.members.back()));
    attributes.set("turn", bucket.turn);
    merged_.setOrigin(first.origin);
    const Node& node = merged_.add(first.op, operands, attributes, types);
    size_t next = 0;
    for (const Node* member : bucket.members) {
      for (Value result : member->results()) copier_.bind(result, node.result(next++));
    }
  }

  const Graph& graph_;
  bool isLastMerging_;
  Participants collectives_;
  std::vector<Bucket> buckets_;
  std::vector<Bucket*> bucketOf_;  // By node id.
  Graph merged_;
  GraphCopier copier_;
};

}  // namespace

Graph mergeCollectives(const Graph& graph, int64_t bucketBytes, const std::optional<Grouping>& only) {
  return Merger(graph, bucketBytes, only).run();
}

Graph handToLibrary(const Graph& graph) {
  return rewrite(graph, [](const Node& node) {
    if (!isCollective(node.op) || isPointToPoint(node.op) || !suitsLibrary(Collective::of(node), node.types[0].dtype))
      return Values();
    Attributes attributes = node.attributes;
    attributes.set("library", 1);
    return node.graph->add(node.op, node.operands, attributes, node.types).results();
  });
}

}  // namespace onnxfit
