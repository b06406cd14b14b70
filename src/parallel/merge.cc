#include "parallel/merge.h"

#include <algorithm>
#include <limits>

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

Ints dueOf(const Node* node) { return node->attributes.has("due") ? node->attributes.ints("due") : Ints{node->id}; }

/// For each node, the longest chain of collectives that depends on it.
std::vector<int> countFollowers(const Graph& graph) {
  std::vector<int> followers(graph.nodes().size());
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    const int chain = followers[(*node)->id] + (isCollective((*node)->op) ? 1 : 0);
    for (Value operand : (*node)->operands) {
      followers[operand.node().id] = std::max(followers[operand.node().id], chain);
    }
  }
  return followers;
}

bool canShareBucket(const Node& a, const Node& b) {
  return a.types[0].dtype == b.types[0].dtype && Collective::of(a) == Collective::of(b);
}

/// A collective that none follows, such as the loss's, can go with any that comes after all that it needs. If it would
/// otherwise travel alone, it counts as having that one's followers. It never holds up one that needs no other, as the
/// count of the labels does, because the backward pass waits for that.
void findCompany(const Graph& graph, const std::vector<const Node*>& collectives, std::vector<int>& followers) {
  constexpr int kNone = std::numeric_limits<int>::max();
  std::vector<int> fewestBefore(graph.nodes().size(), kNone);
  for (const Node* node : graph.nodes()) {
    for (Value operand : node->operands) {
      const int source = operand.node().id;
      fewestBefore[node->id] =
          std::min(fewestBefore[node->id], isCollective(operand.op()) ? followers[source] : fewestBefore[source]);
    }
  }
  for (const Node* node : collectives) {
    if (followers[node->id] > 0) continue;
    int fewest = fewestBefore[node->id];
    for (const Node* other : collectives) {
      const bool canWait = followers[other->id] == 0 || fewestBefore[other->id] != kNone;
      if (other != node && canWait && canShareBucket(*node, *other)) fewest = std::min(fewest, followers[other->id]);
    }
    if (fewest < fewestBefore[node->id]) followers[node->id] = fewest;
  }
}

/// In the order in which their last members are due.
std::vector<Bucket> fillBuckets(const Graph& graph, int64_t bucketBytes) {
  std::vector<const Node*> collectives = graph.nodes();
  std::erase_if(collectives, [](const Node* node) { return !isCollective(node->op); });
  std::ranges::sort(collectives, {}, dueOf);
  std::vector<int> followers = countFollowers(graph);
  findCompany(graph, collectives, followers);
  std::vector<Bucket> buckets;
  for (const Node* node : collectives) {
    const auto latest = std::find_if(buckets.rbegin(), buckets.rend(), [&](const Bucket& bucket) {
      return bucket.followers == followers[node->id] && canShareBucket(*bucket.members[0], *node);
    });
    const bool fits = latest != buckets.rend() && bucketBytes > 0 && latest->bytes + wholeBytes(*node) <= bucketBytes;
    Bucket& bucket = fits ? *latest : buckets.emplace_back(Bucket{.followers = followers[node->id]});
    bucket.members.push_back(node);
    bucket.bytes += wholeBytes(*node);
  }
  std::ranges::sort(buckets, {}, [](const Bucket& bucket) { return dueOf(bucket.members.back()); });
  return buckets;
}

class Merger {
 public:
  Merger(const Graph& graph, int64_t bucketBytes)
      : graph_(graph),
        buckets_(fillBuckets(graph, bucketBytes)),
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
        for (const Node* next : withSources(isCollective(node->op) ? (*nextBucket++)->members[0] : node, isEmitted)) {
          isCollective(next->op) ? emit(*bucketOf_[next->id]) : static_cast<void>(copier_.copy(*next));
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

  /// The node after all that it needs, less those that are `isDone`, which it marks. One member stands for a bucket.
  std::vector<const Node*> withSources(const Node* last, std::vector<bool>& isDone) const {
    std::vector<const Node*> order;
    for (std::vector pending = {last}; !pending.empty();) {
      const Node* node = pending.back();
      const size_t waiting = pending.size();
      for (const Node* member : isDone[node->id] ? std::vector<const Node*>() : groupOf(node)) {
        for (Value operand : member->operands) {
          if (!isDone[operand.node().id]) pending.push_back(&operand.node());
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
    Attributes attributes = Collective::of(first).attributes();
    attributes.set("turn", bucket.turn);
    merged_.setOrigin(first.origin);
    const Node& node = merged_.add(first.op, operands, attributes, types);
    size_t next = 0;
    for (const Node* member : bucket.members) {
      for (Value result : member->results()) copier_.bind(result, node.result(next++));
    }
  }

  const Graph& graph_;
  std::vector<Bucket> buckets_;
  std::vector<Bucket*> bucketOf_;  // By node id.
  Graph merged_;
  GraphCopier copier_;
};

}  // namespace

Graph mergeCollectives(const Graph& graph, int64_t bucketBytes) { return Merger(graph, bucketBytes).run(); }

}  // namespace onnxfit
