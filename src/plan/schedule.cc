#include "plan/schedule.h"

#include <algorithm>
#include <map>
#include <set>

namespace onnxfit {
namespace {

/// Scalars cost nothing to hold, and may be all that an early update waits for.
constexpr int64_t kNegligibleBytes = 64;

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
      if (missing_[node->id] == 0) ready_.insert(node->id);
    }
  }

  Schedule run() {
    Schedule order;
    while (!ready_.empty()) {
      const Node& node = *graph_.nodes()[choose()];
      order.push_back(&node);
      ready_.erase(node.id);
      for (Value storage : reads_[node.id]) pendingReaders_[storage.id()].erase(node.id);
      for (Value result : node.results()) {
        for (int reader : pendingReaders_[result.id()]) {
          if (--missing_[reader] == 0) ready_.insert(reader);
        }
      }
    }
    return order;
  }

 private:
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

  int choose() const {
    std::optional<int> earliest;
    for (int id : ready_) {
      const Node& node = *graph_.nodes()[id];
      if (wouldOverwriteTooSoon(node)) continue;
      if (memoryGrowth(node) <= kNegligibleBytes) return id;
      if (!earliest) earliest = id;
    }
    // If every node would overwrite too soon, the memory plan sends this one's update through the arena.
    return earliest.value_or(*ready_.begin());
  }

  const Graph& graph_;
  std::vector<const std::string*> updated_;
  std::map<std::string, int> states_;          // The value id of each.
  std::vector<Values> reads_;                  // By node: the storage that it reads.
  std::vector<int> missing_;                   // By node: how much of that is yet to be written.
  std::vector<std::set<int>> pendingReaders_;  // By storage.
  std::set<int> ready_;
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
