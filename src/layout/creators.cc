#include "layout/creators.h"

#include <algorithm>

#include "base/error.h"
#include "layout/unwind.h"

namespace onnxfit {
namespace {

using Kind = Creator::Kind;
using Part = WeightLayout::Part;

/// Bounds the search, which would otherwise follow a weight that is added to an activation through the whole model.
constexpr size_t kLongestPath = 12;

struct Candidate {
  Kind kind;
  int priority;
  int place;
  Part part;

  auto rank() const { return std::tuple(-priority, -part.packing.box().size(), place); }
};

/// A State that has yet to get its layout.
struct Unsettled {
  Shape shape;
  std::vector<Candidate> candidates;  ///< The best first.
  std::vector<std::string> leaders;   ///< States whose layout it could follow. Any one will do.
};

std::string describe(const Node& node) { return fmt::format("{} of {}", nameOf(node.op), node.origin); }

class Search {
 public:
  Search(const Graph& graph, const std::set<std::string>& states, const CreatorRule& creatorOf)
      : users_(findUsers(graph)), states_(states), creatorOf_(creatorOf) {}

  Unsettled from(Value state) {
    found_ = {state.shape()};
    seen_.clear();
    visit(state);
    rank(found_.candidates);
    return std::move(found_);
  }

 private:
  void visit(Value value) {
    for (const Node* user : users_[value.id()]) {
      for (size_t position = 0; user != nullptr && position < user->operands.size(); ++position) {
        if (user->operands[position] != value || user->types[0].size() == 0) continue;
        if (!seen_.emplace(user, position).second) continue;
        if (const std::optional<Creator> creator = creatorOf_(*user, position)) addCandidate(*user, *creator);
        if (!canUnwind(*user) || path_.size() == kLongestPath) continue;
        if (path_.empty() && isElementwise(user->op)) addLeaders(*user, value);
        path_.emplace_back(user, position);
        visit(user->result());
        path_.pop_back();
      }
    }
  }

  void addCandidate(const Node& consumer, const Creator& creator) {
    std::optional<Packing> packing = creator.packing;
    for (auto step = path_.rbegin(); step != path_.rend() && packing; ++step) {
      packing = unwind(*step->first, step->second, *packing);
    }
    if (!packing) return;
    Part part{*packing, describe(consumer)};
    for (const auto& [node, position] : path_) part.path.emplace_back(nameOf(node->op));
    found_.candidates.push_back({creator.kind, 0, consumer.id, std::move(part)});
  }

  void addLeaders(const Node& elementwise, Value state) {
    for (Value other : elementwise.operands) {
      if (other == state || other.op() != Op::State) continue;
      if (const std::string& name = other.node().attributes.text("name"); states_.contains(name)) {
        found_.leaders.push_back(name);
      }
    }
  }

  static void rank(std::vector<Candidate>& candidates) {
    std::vector<Packing> ofProducts;
    for (const Candidate& candidate : candidates) {
      if (candidate.kind == Kind::Product) ofProducts.push_back(candidate.part.packing);
    }
    for (Candidate& candidate : candidates) {
      candidate.priority = candidate.kind != Kind::Lookup ? 1 : ofProducts.empty() ? 2 : 0;
    }
    std::erase_if(candidates, [&](const Candidate& candidate) {
      const Packing& own = candidate.part.packing;
      const auto contradicts = [&](const Packing& other) { return other.box() == own.box() && other != own; };
      return candidate.kind == Kind::Product && std::ranges::any_of(ofProducts, contradicts);
    });
    std::ranges::stable_sort(candidates, {}, &Candidate::rank);
  }

  std::vector<std::vector<const Node*>> users_;
  const std::set<std::string>& states_;
  const CreatorRule& creatorOf_;
  Unsettled found_;
  std::vector<std::pair<const Node*, size_t>> path_;
  std::set<std::pair<const Node*, size_t>> seen_;
};

const std::string* settledLeader(const Unsettled& state, const WeightLayouts& settled) {
  const auto leader =
      std::ranges::find_if(state.leaders, [&](const std::string& name) { return settled.contains(name); });
  return leader == state.leaders.end() ? nullptr : &*leader;
}

bool mustWait(const Unsettled& state, const WeightLayouts& settled) {
  Region claimed;
  for (const Candidate& candidate : state.candidates) claimed = claimed | Region(candidate.part.packing.box());
  return !state.leaders.empty() && claimed.size() < elementCount(state.shape) && !settledLeader(state, settled);
}

WeightLayout settle(const Unsettled& state, const WeightLayouts& settled) {
  WeightLayout layout{state.shape};
  Region unclaimed(Box::whole(state.shape));
  const auto claim = [&](const Part& wish) {
    const Region claimed = unclaimed & Region(wish.packing.box());
    for (const Box& box : claimed.boxes())
      layout.parts.push_back({wish.packing.restrictedTo(box), wish.creator, wish.path});
    unclaimed = unclaimed - claimed;
  };
  for (const Candidate& candidate : state.candidates) claim(candidate.part);
  if (const std::string* leader = settledLeader(state, settled)) {
    for (const Part& part : settled.at(*leader).parts) claim({part.packing, fmt::format("follows \"{}\"", *leader)});
  }
  claim({Packing::rowMajor(Box::whole(state.shape))});
  return layout;
}

}  // namespace

std::optional<Creator> matrixOrTableCreator(const Node& node, size_t operand) {
  const Box whole = Box::whole(node.operands[operand].shape());
  // Packing a panel is a plain copy if the rows are contiguous, and a transposition if not.
  if (node.op == Op::MatMul) return Creator{Creator::Kind::Product, Packing::rowMajor(whole)};
  if ((node.op != Op::Gather && node.op != Op::ScatterAdd) || operand != 0) return std::nullopt;
  const int64_t axis = node.attributes.integer("axis");
  const Ints order = joined(joined({axis}, range(0, axis)), range(axis + 1, whole.rank()));
  return Creator{Creator::Kind::Lookup, Packing::inOrder(whole, order)};
}

WeightLayouts chooseLayouts(const Graph& graph, const std::set<std::string>& states, const CreatorRule& creatorOf) {
  Search search(graph, states, creatorOf);
  std::vector<std::pair<std::string, Unsettled>> waiting;
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::State || node->types[0].size() == 0 || !states.contains(node->attributes.text("name")))
      continue;
    waiting.emplace_back(node->attributes.text("name"), search.from(node->result()));
  }
  // Sort by best creator, so that the first State still waiting is the one at which to break a cycle.
  std::ranges::stable_sort(waiting, {}, [](const auto& entry) {
    const std::vector<Candidate>& candidates = entry.second.candidates;
    return candidates.empty() ? decltype(candidates[0].rank()){1, 0, 0} : candidates[0].rank();
  });
  WeightLayouts settled;
  while (!waiting.empty()) {
    const size_t settledBefore = settled.size();
    for (const auto& [name, state] : waiting) {
      if (!mustWait(state, settled)) settled[name] = settle(state, settled);
    }
    if (settled.size() == settledBefore) settled[waiting[0].first] = settle(waiting[0].second, settled);
    std::erase_if(waiting, [&](const auto& entry) { return settled.contains(entry.first); });
  }
  return settled;
}

}  // namespace onnxfit
