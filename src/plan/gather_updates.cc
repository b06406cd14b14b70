#include "plan/gather_updates.h"

#include <algorithm>
#include <set>

namespace onnxfit {
namespace {

/// A pass over this many bytes takes far longer than a launch, so holding more gradients would gain nothing.
constexpr int64_t kMostHeldBytes = 64 << 20;

/// By node id.
std::vector<bool> findDeferrable(const LaidOutGraph& program, const Schedule& order,
                                 const std::function<bool(const Node&)>& launchesTogether) {
  std::vector<bool> isDeferrable(program.graph.nodes().size());
  std::vector<bool> isNeededSoon(isDeferrable.size());
  for (auto place = order.rbegin(); place != order.rend(); ++place) {
    const Node& node = **place;
    isDeferrable[node.id] = !isNeededSoon[node.id] && !isCollective(node.op) && launchesTogether(node);
    const bool passesOn = isCollective(node.op) && !isPointToPoint(node.op) && !isNeededSoon[node.id];
    if (isDeferrable[node.id] || passesOn) continue;
    for (Value operand : node.operands) isNeededSoon[program.viewOf(operand).storage.node().id] = true;
  }
  return isDeferrable;
}

class Gatherer {
 public:
  explicit Gatherer(const LaidOutGraph& program) : program_(program) {}

  void defer(const Node& node) {
    depths_[&node] = depthOf(node);
    waiting_.push_back(&node);
    for (Value operand : node.operands) {
      const Value storage = program_.viewOf(operand).storage;
      if (!isLeaf(storage.op()) && held_.insert(storage.id()).second) heldBytes_ += storage.type().bytes();
    }
    if (heldBytes_ >= kMostHeldBytes) release();
  }

  void add(const Node& node) {
    if (depthOf(node) > 0) release();
    result_.order.push_back(&node);
  }

  GatheredSchedule finish() {
    release();
    return std::move(result_);
  }

 private:
  /// The longest chain of waiting nodes that leads to this one.
  int depthOf(const Node& node) const {
    int depth = 0;
    for (Value operand : node.operands) {
      const auto source = depths_.find(&program_.viewOf(operand).storage.node());
      if (source != depths_.end()) depth = std::max(depth, source->second + 1);
    }
    return depth;
  }

  void release() {
    std::ranges::stable_sort(waiting_, {}, [&](const Node* node) { return depths_.at(node); });
    const int last = static_cast<int>(result_.order.size() + waiting_.size()) - 1;
    for (const Node* node : waiting_) {
      result_.heldUntil[static_cast<int>(result_.order.size())] = last;
      result_.order.push_back(node);
    }
    waiting_.clear();
    depths_.clear();
    held_.clear();
    heldBytes_ = 0;
  }

  const LaidOutGraph& program_;
  Schedule waiting_;
  std::map<const Node*, int> depths_;
  std::set<int> held_;
  int64_t heldBytes_ = 0;
  GatheredSchedule result_;
};

}  // namespace

GatheredSchedule gatherUpdates(const LaidOutGraph& program, const Schedule& order,
                               const std::function<bool(const Node&)>& launchesTogether) {
  const std::vector<bool> isDeferrable = findDeferrable(program, order, launchesTogether);
  Gatherer gatherer(program);
  for (const Node* node : order) isDeferrable[node->id] ? gatherer.defer(*node) : gatherer.add(*node);
  return gatherer.finish();
}

}  // namespace onnxfit
