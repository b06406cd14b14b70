#include "plan/schedule.h"

#include <algorithm>
#include <map>
#include <set>

#include "ir/collective.h"

namespace onnxfit {
namespace {

/// Scalars cost nothing to hold, and may be all that an early update waits for.
constexpr int64_t kNegligibleBytes = 64;

bool holdsMemory(const Node& collective) { return wholeBytes(collective) > kNegligibleBytes; }

class Scheduler {
 public:
  explicit Scheduler(const LaidOutGraph& program)
      : graph_(program.graph),
        updated_(findUpdatedStates(program)),
        reads_(graph_.nodes().size()),
        missing_(graph_.nodes().size()),
        pendingReaders_(graph_.valueCount()) {
    for (const Node* node : graph_.nodes()) {
      if (node->op == Op::State) states_[node->attributes.text("name")] = node->firstValueId;
      if (isLeaf(node->op) || isView(node->op)) continue;
      for (Value operand : node->operands) {
        const Value storage = program.viewOf(operand).storage;
        if (!pendingReaders_[storage.id()].insert(node->id).second) continue;
        reads_[node->id].push_back(storage);
        if (!isLeaf(storage.op())) ++missing_[node->id];
      }
      if (missing_[node->id] == 0) makeReady(*node);
    }
  }

  Schedule run() {
    while (!ready_.empty() || !startable_.empty() || !inFlight_.empty()) {
      if (const Node* next = nextCollective(); next != nullptr && !shouldHoldBack(*next)) {
        start(*next);
      } else if (const Node* awaited = awaitedCollective()) {
        finish(*awaited);
      } else if (!ready_.empty()) {
        const Node& node = *graph_.nodes()[choose()];
        ready_.erase(node.id);
        complete(node);
      } else {
        start(*startable_.at(turn_));
      }
    }
    return std::move(order_);
  }

 private:
  void makeReady(const Node& node) {
    if (isCollective(node.op)) {
      startable_[node.attributes.integer("turn")] = &node;
    } else {
      ready_.insert(node.id);
    }
  }

  void complete(const Node& node) {
    order_.push_back(&node);
    for (Value storage : reads_[node.id]) pendingReaders_[storage.id()].erase(node.id);
    for (Value result : node.results()) {
      for (int reader : pendingReaders_[result.id()]) {
        if (--missing_[reader] == 0) makeReady(*graph_.nodes()[reader]);
      }
    }
  }

  bool wouldOverwriteTooSoon(const Node& node) const {
    for (size_t i = 0; i < node.types.size(); ++i) {
      const std::string* name = updated_[node.firstValueId + i];
      if (name == nullptr || !states_.contains(*name)) continue;
      const std::set<int>& readers = pendingReaders_[states_.at(*name)];
      if (readers.size() > readers.count(node.id)) return true;
    }
    return false;
  }

  int64_t memoryGrowth(const Node& node) const {
    int64_t bytes = 0;
    for (size_t i = 0; i < node.types.size(); ++i) bytes += updated_[node.firstValueId + i] ? 0 : node.types[i].bytes();
    for (Value storage : reads_[node.id]) {
      if (!isLeaf(storage.op()) && pendingReaders_[storage.id()].size() == 1) bytes -= storage.type().bytes();
    }
    return bytes;
  }

  std::optional<int> chooseSafely() const {
    std::optional<int> earliest;
    for (int id : ready_) {
      const Node& node = *graph_.nodes()[id];
      if (wouldOverwriteTooSoon(node)) continue;
      if (memoryGrowth(node) <= kNegligibleBytes) return id;
      if (!earliest) earliest = id;
    }
    return earliest;
  }

  /// If every ready node would overwrite a State too soon, take the first: its update then goes through the arena.
  int choose() const { return chooseSafely().value_or(*ready_.begin()); }

  const Node* nextCollective() const { return startable_.contains(turn_) ? startable_.at(turn_) : nullptr; }

  /// Whether the collective gathers sharded weights. Such a one could start at any time, and only takes memory.
  bool isPrefetch(const Node& collective) const {
    return collective.op == Op::AllGather &&
           std::ranges::all_of(reads_[collective.id], [](Value storage) { return isLeaf(storage.op()); });
  }

  bool shouldHoldBack(const Node& collective) const {
    const auto isPrefetching = [&](const Node* other) { return isPrefetch(*other); };
    return wouldOverwriteTooSoon(collective) ||
           (isPrefetch(collective) && std::ranges::any_of(inFlight_, isPrefetching));
  }

  /// Starting a bucket finishes the earlier ones of its kind, so that few buckets are in memory at once.
  void start(const Node& collective) {
    order_.push_back(&collective);
    startable_.erase(turn_++);
    for (const Node* earlier : std::vector(inFlight_)) {
      // Waiting for a Receive or for a scalar would free nothing.
      const bool canLinger = earlier->op == Op::Receive || (earlier->op == Op::Send && !holdsMemory(*earlier));
      if (earlier->op == collective.op && !isPrefetch(*earlier) && !canLinger) finish(*earlier);
    }
    inFlight_.push_back(&collective);
  }

  void finish(const Node& collective) {
    std::erase(inFlight_, &collective);
    complete(collective);
  }

  int firstReader(const Node& node) const {
    auto first = static_cast<int>(graph_.nodes().size());
    for (Value result : node.results()) {
      if (!pendingReaders_[result.id()].empty()) first = std::min(first, *pendingReaders_[result.id()].begin());
    }
    return first;
  }

  /// The collective that cannot be left running any longer, if there is one.
  const Node* awaitedCollective() const {
    if (inFlight_.empty()) return nullptr;
    const std::optional<int> next = chooseSafely();
    if (next && memoryGrowth(*graph_.nodes()[*next]) <= kNegligibleBytes) return nullptr;
    // A full bucket whose turn has not come waits for an update, which waits for an earlier bucket: finish that one.
    const auto isBucket = [&](const Node* each) { return !isPrefetch(*each) && !isPointToPoint(each->op); };
    const auto oldest = std::ranges::find_if(inFlight_, isBucket);
    if (oldest != inFlight_.end() && nextCollective() == nullptr &&
        std::ranges::any_of(startable_,
                            [&](const auto& entry) { return isBucket(entry.second) && holdsMemory(*entry.second); })) {
      return *oldest;
    }
    const Node* needed = std::ranges::min(inFlight_, {}, [&](const Node* each) { return firstReader(*each); });
    return !next || firstReader(*needed) < *next ? needed : nullptr;
  }

  const Graph& graph_;
  std::vector<const std::string*> updated_;
  std::map<std::string, int> states_;          // The value id of each.
  std::vector<Values> reads_;                  // By node: the storage that it reads.
  std::vector<int> missing_;                   // By node: how many of its reads are yet to be written.
  std::vector<std::set<int>> pendingReaders_;  // By storage.
  std::set<int> ready_;
  std::map<int64_t, const Node*> startable_;  // The collectives that have their operands, by turn.
  std::vector<const Node*> inFlight_;
  int64_t turn_ = 0;
  Schedule order_;
};

}  // namespace

std::vector<const std::string*> findUpdatedStates(const LaidOutGraph& program) {
  std::vector<const std::string*> states(program.graph.valueCount());
  for (const NamedValue& update : program.graph.updates)
    states[program.viewOf(update.value).storage.id()] = &update.name;
  return states;
}

Schedule schedule(const LaidOutGraph& program) { return Scheduler(program).run(); }

}  // namespace onnxfit
