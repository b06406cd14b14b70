#include "parallel/choose_splits.h"

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "parallel/dependence.h"

namespace onnxfit {
namespace {

/// Stops a search that has run into the residual stream. A block has far fewer nodes in a row.
constexpr int kDeepestSearch = 64;
/// A block ends by all-reducing its result, which must not dwarf what was split, as a low-rank product's would.
constexpr int64_t kMostWidening = 4;
/// A split table costs an all-reduce, so a table this many times smaller than the largest stays whole.
constexpr int64_t kSmallTableShare = 16;

/// What all searches read.
struct Survey {
  Dependence dependence;
  std::vector<std::vector<const Node*>> users;
  const std::set<std::string>& keptWhole;
  SplitChoice choice;
};

/// One attempt to have some values split, by splitting the weights that they come from.
class Search {
 public:
  explicit Search(const Survey& survey) : survey_(survey) {}

  const WeightSplits& splits() const { return splits_; }
  double savedBytes() const { return savedBytes_; }
  const std::string& obstacle() const { return obstacle_; }

  /// Tries to have the value computed with this split. On failure the value stays whole.
  bool reach(Value value, const Split& split, int depth = 0) {
    if (!survey_.dependence.needsWeights(value) || depth > kDeepestSearch) return false;
    if (const auto [seen, isNew] = values_.try_emplace(value.id()); !isNew) return seen->second == split;
    const Node& node = value.node();
    if (node.op == Op::State) return claim(node, split) && markSplit(value, split);
    const std::optional<Strategy> strategy = strategyFromResult(value, split);
    return strategy && reachOperands(node, *strategy, depth) && markSplit(value, split);
  }

  /// Whether the product can be computed as partial sums over `terms`, with no exchange on the way to it.
  bool close(const Node& product, size_t activation, const Split& terms) {
    const std::optional<Strategy> strategy = strategyFromOperand(product, activation, terms);
    const size_t weight = 1 - activation;
    nodes_.insert(product.id);
    return strategy && reach(product.operands[activation], terms) &&
           reach(product.operands[weight], strategy->operands[weight].parts) && joinReaders();
  }

 private:
  bool markSplit(Value value, const Split& split) {
    values_[value.id()] = split;
    nodes_.insert(value.node().id);
    if (survey_.dependence.isActivation(value)) unread_.emplace_back(value, split);
    return true;
  }

  bool claim(const Node& state, const Split& split) {
    const std::string& name = state.attributes.text("name");
    if (survey_.keptWhole.contains(name)) return false;
    if (survey_.choice.splits.contains(name)) return survey_.choice.splits.at(name) == split;
    splits_[name] = split;
    const auto share = static_cast<double>(split.units() - split.unitsOf(0)) / static_cast<double>(split.units());
    savedBytes_ += share * static_cast<double>(state.types[0].bytes());
    return true;
  }

  std::optional<Strategy> strategyFromResult(Value value, const Split& split) const {
    const Node& node = value.node();
    if (std::optional<Strategy> strategy = splitStrategy(node, Side::Result, value.index(), split)) return strategy;
    if (node.op != Op::Slice) return std::nullopt;
    // Each slice of a fused projection is a run of its own.
    const Value fused = node.operands[0];
    std::set<int64_t> ends = {fused.dim(split.axis)};
    for (const Node* user : survey_.users[fused.id()]) {
      if (user == nullptr || user->op != Op::Slice) continue;
      const int64_t start = user->attributes.ints("start")[split.axis];
      ends.insert({start, start + user->types[0].shape[split.axis]});
    }
    Ints inners;
    int64_t start = 0;
    for (int64_t end : ends) {
      if ((end - start) % split.units() != 0) return std::nullopt;
      if (end > start) inners.push_back((end - start) / split.units());
      start = end;
    }
    const std::optional<Strategy> strategy = strategyFromOperand(node, 0, split.withInners(inners));
    return strategy && strategy->results[0].parts == split ? strategy : std::nullopt;
  }

  bool reachOperands(const Node& node, const Strategy& strategy, int depth) {
    const auto reachEach = [&](bool (Dependence::*isOfKind)(Value) const) {
      bool isSplit = false;
      for (size_t i = 0; i < node.operands.size(); ++i) {
        if (!strategy.operands[i].isSplit() || !(survey_.dependence.*isOfKind)(node.operands[i])) continue;
        isSplit |= reach(node.operands[i], strategy.operands[i].parts, depth + 1);
      }
      return isSplit;
    };
    const bool continues = reachEach(&Dependence::isActivation);
    // A bias or a scale follows its activation. Only a product's weight can begin a split.
    if (!continues && node.op != Op::MatMul && survey_.dependence.isActivation(node.result())) return false;
    return reachEach(&Dependence::isParameter) || continues;
  }

  bool joinReaders() {
    while (!unread_.empty()) {
      const auto [value, split] = unread_.back();
      unread_.pop_back();
      for (const Node* user : survey_.users[value.id()]) {
        if (user != nullptr && (nodes_.contains(user->id) || join(*user, value, split))) continue;
        obstacle_ = fmt::format("{} needs all of what it multiplies", user != nullptr ? user->origin : "an output");
        return false;
      }
    }
    return true;
  }

  bool join(const Node& reader, Value value, const Split& split) {
    const size_t position = std::ranges::find(reader.operands, value) - reader.operands.begin();
    const std::optional<Strategy> strategy = strategyFromOperand(reader, position, split);
    if (!strategy) return false;
    const bool closesToo = reader.op == Op::MatMul && survey_.dependence.isParameter(reader.operands[1 - position]);
    if (strategy->results[0].isSummed() && !closesToo) return false;
    nodes_.insert(reader.id);
    reachOperands(reader, *strategy, 0);
    for (Value result : reader.results()) {
      if (strategy->results[result.index()].isSplit()) markSplit(result, strategy->results[result.index()].parts);
    }
    return true;
  }

  const Survey& survey_;
  WeightSplits splits_;
  double savedBytes_ = 0;
  std::string obstacle_;
  std::map<int, std::optional<Split>> values_;   // By value id: all that were tried.
  std::set<int> nodes_;                          // The ids of the nodes that work on parts.
  std::vector<std::pair<Value, Split>> unread_;  // Split activations whose readers are yet to be checked.
};

class Chooser {
 public:
  Chooser(const Graph& graph, int64_t devices, const std::set<std::string>& keptWhole)
      : graph_(graph), devices_(devices), survey_{Dependence(graph), findUsers(graph), keptWhole} {}

  SplitChoice run() {
    for (const Node* node : graph_.nodes()) {
      if (node->op == Op::MatMul) tryBlock(*node);
    }
    splitTables();
    for (const Node* node : graph_.nodes()) {
      if (node->op == Op::CrossEntropy) trySplit(node->operands[0], 1, "by classes, for " + node->origin);
    }
    double bytes = 0;
    for (const Node* node : graph_.nodes()) {
      if (node->op != Op::State) continue;
      bytes += static_cast<double>(node->types[0].bytes());
      survey_.choice.reasons.try_emplace(node->attributes.text("name"), whyWhole(*node));
    }
    survey_.choice.savedShare = savedBytes_ / std::max(bytes, 1.0);
    return survey_.choice;
  }

 private:
  void accept(const Search& search, const std::string& reason) {
    savedBytes_ += search.savedBytes();
    for (const auto& [name, split] : search.splits()) {
      survey_.choice.splits[name] = split;
      survey_.choice.reasons[name] = reason;
    }
  }

  /// The graph does not state the number of heads, so this tries each grouping of the terms, the coarsest first.
  void tryBlock(const Node& product) {
    const size_t activation = survey_.dependence.isParameter(product.operands[1]) ? 0 : 1;
    const Value x = product.operands[activation];
    const Value weight = product.operands[1 - activation];
    if (!survey_.dependence.isActivation(x) || !survey_.dependence.isParameter(weight)) return;
    const int64_t axis = x.rank() - 1 - static_cast<int64_t>(activation);
    const int64_t terms = x.dim(axis);
    if (product.types[0].size() > kMostWidening * x.size()) return;

    std::optional<Search> best;
    for (int64_t units = devices_; units <= terms; ++units) {
      if (terms % units != 0) continue;
      Search search(survey_);
      if (search.close(product, activation, Split::balanced(units, devices_).along(axis).withInners({terms / units}))) {
        if (!best || search.savedBytes() > best->savedBytes()) best.emplace(std::move(search));
      } else if (!search.obstacle().empty()) {
        obstacles_[storageOf(weight).id()] = search.obstacle();
      }
    }
    if (best) accept(*best, "in the block that ends in " + product.origin);
  }

  void trySplit(Value value, int64_t axis, const std::string& reason) {
    Search search(survey_);
    if (value.dim(axis) >= devices_ && search.reach(value, Split::balanced(value.dim(axis), devices_).along(axis))) {
      accept(search, reason);
    }
  }

  void splitTables() {
    std::vector<const Node*> lookups = graph_.nodes();
    std::erase_if(lookups, [&](const Node* node) {
      return node->op != Op::Gather || !survey_.dependence.isParameter(node->operands[0]) ||
             !isFloat(node->types[0].dtype);
    });
    int64_t largest = 0;
    for (const Node* lookup : lookups) largest = std::max(largest, lookup->operands[0].size());
    for (const Node* lookup : lookups) {
      if (kSmallTableShare * lookup->operands[0].size() < largest) continue;
      trySplit(lookup->operands[0], lookup->attributes.integer("axis"), "by rows, for " + lookup->origin);
    }
  }

  std::string whyWhole(const Node& state) const {
    if (survey_.keptWhole.contains(state.attributes.text("name"))) return "its updates need all of it";
    if (obstacles_.contains(state.firstValueId)) return obstacles_.at(state.firstValueId);
    const Node* reader = &state;
    while (reader != nullptr && survey_.dependence.isParameter(reader->result()) && reader->op != Op::Gather) {
      const std::vector<const Node*>& next = survey_.users[reader->firstValueId];
      reader = next.empty() ? nullptr : next[0];
    }
    switch (reader != nullptr ? reader->op : Op::Copy) {
      case Op::Gather: return "it is a small table";
      case Op::Conv:
      case Op::ConvInputGrad: return "convolutions are not split";
      case Op::MatMul:
        return fmt::format("no other product pairs with {} across {} or more heads or columns", reader->origin,
                           devices_);
      default: return "it acts on values that every device has whole";
    }
  }

  const Graph& graph_;
  int64_t devices_;
  Survey survey_;
  double savedBytes_ = 0;
  std::map<int, std::string> obstacles_;  // By a weight's value id.
};

}  // namespace

SplitChoice chooseSplits(const Graph& forward, int64_t devices, const std::set<std::string>& keptWhole) {
  return Chooser(forward, devices, keptWhole).run();
}

}  // namespace onnxfit
