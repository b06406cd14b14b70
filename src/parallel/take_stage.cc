#include "parallel/take_stage.h"

#include <algorithm>
#include <limits>
#include <set>

#include "ir/barrier.h"
#include "ir/place.h"
#include "ir/rewrite.h"
#include "parallel/micro_batches.h"
#include "parallel/timetable.h"

namespace onnxfit {
namespace {

// Special values in place of a micro-batch's number.
constexpr int64_t kNone = -1;
constexpr int64_t kSeveral = -2;

class StageTaker {
 public:
  StageTaker(const Graph& step, const HomeOf& homeOf, const Mesh& mesh, const Mesh::Position& position)
      : step_(step),
        homeOf_(homeOf),
        mesh_(mesh),
        position_(position),
        facts_(step.nodes().size()),
        readers_(step.valueCount()),
        copier_(step, own_) {}

  Graph run() {
    for (const Node* node : step_.nodes()) {
      facts_[node->id].stage = stageFor(*node);
      facts_[node->id].microBatch = microBatchFor(*node);
      if (isStaged(*node)) need(node->operands[0], of(*node).stage);
    }
    for (const NamedValue& output : step_.outputs) {
      for (int64_t stage = 0; stage < mesh_.stages; ++stage) need(output.value, stage);
    }
    assignSlots();

    std::vector<const Node*> order = step_.nodes();
    std::ranges::stable_sort(order, {}, [&](const Node* node) { return of(*node).slot; });
    for (const Node* node : order) {
      own_.setOrigin(node->origin);
      add(*node);
      for (Value result : node->results()) {
        for (int64_t stage : readers_[result.id()]) transfer(result, stage);
      }
    }
    for (const auto& [name, value] : step_.outputs) own_.outputs.push_back({name, copier_[value]});
    for (const auto& [name, value] : step_.updates) {
      if (homeOf_(name) == position_.stage) own_.updates.push_back({name, copier_[value]});
    }
    return withoutDeadNodes(std::move(own_));
  }

 private:
  struct Facts {
    int64_t stage = kAnyStage;
    int64_t microBatch = kNone;
    int64_t slot = 0;
  };

  const Facts& of(const Node& node) const { return facts_[node.id]; }

  int64_t stageFor(const Node& node) const {
    if (node.op == Op::State) return homeOf_(node.attributes.text("name"));
    if (isStaged(node)) return node.attributes.integer("to");
    int64_t stage = kAnyStage;
    for (Value operand : node.operands) stage = std::max(stage, of(operand.node()).stage);
    return stage;
  }

  /// A sum over micro-batches belongs to the latest micro-batch in it. A value that is computed from the data of all
  /// micro-batches, such as the number of labels, belongs to none.
  int64_t microBatchFor(const Node& node) const {
    if (node.op == Op::Input) {
      const std::optional<MicroBatchInput> parsed = parseMicroBatchInput(node.attributes.text("name"));
      return parsed ? parsed->microBatch : kNone;
    }
    int64_t found = kNone;
    for (Value operand : node.operands) {
      const int64_t other = of(operand.node()).microBatch;
      if (of(node).stage != kAnyStage) {
        found = std::max(found, other);
      } else if (other != kNone) {
        found = found == kNone || found == other ? other : kSeveral;
      }
    }
    return found;
  }

  void need(Value value, int64_t stage) {
    const int64_t from = of(value.node()).stage;
    if (from != kAnyStage && from != stage) readers_[value.id()].insert(stage);
  }

  bool isInTimetable(const Node& node) const { return of(node).stage != kAnyStage && of(node).microBatch >= 0; }

  void assignSlots() {
    const Timetable timetable(mesh_.stages, std::ranges::max(facts_, {}, &Facts::microBatch).microBatch + 1);
    const std::vector<bool> isForward = findAncestors(step_, {step_.roots().at(0)});
    for (const Node* node : step_.nodes()) {
      auto& [stage, microBatch, slot] = facts_[node->id];
      slot = isInTimetable(*node) ? timetable.slotOf(stage, microBatch, !isForward[node->id]) : timetable.end();
      for (Value operand : node->operands) {
        if (isInTimetable(operand.node())) slot = std::max(slot, of(operand.node()).slot);
      }
    }
    // A node outside the timetable takes the slot of its first reader.
    for (auto node = step_.nodes().rbegin(); node != step_.nodes().rend(); ++node) {
      for (Value operand : (*node)->operands) {
        Facts& source = facts_[operand.node().id];
        if (!isInTimetable(operand.node())) source.slot = std::min(source.slot, of(**node).slot);
      }
    }
  }

  void add(const Node& node) {
    if (of(node).stage != kAnyStage && of(node).stage != position_.stage) return;
    if (isStaged(node)) return copier_.bind(node.result(), copier_[node.operands[0]]);

    Values operands;
    for (Value operand : node.operands) {
      // Without the barrier, the additions of all micro-batches would fuse, and wait for all their terms.
      const bool isEarlier = isInTimetable(operand.node()) && of(operand.node()).microBatch < of(node).microBatch;
      operands.push_back(isEarlier && node.op == Op::Add ? behindBarrier(copier_[operand]) : copier_[operand]);
    }
    Attributes attributes = node.attributes;
    if (isCollective(node.op)) {
      attributes.set("due", joined({of(node).slot}, attributes.has("due") ? attributes.ints("due") : Ints{node.id}));
    }
    copier_.bind(node, own_.add(node.op, operands, attributes, node.types).results());
  }

  void transfer(Value value, int64_t to) {
    const auto [from, microBatch, slot] = of(value.node());
    if (from != position_.stage && to != position_.stage) return;
    const int64_t peer = mesh_.rankAt({position_.device, position_.replica, from == position_.stage ? to : from});
    const int64_t turn = transfers_++;
    const Attributes attributes = {
        {"peer", peer}, {"turn", turn}, {"due", Ints{slot, std::numeric_limits<int64_t>::max(), turn}}};
    if (from == position_.stage) {
      own_.add(Op::Send, {copier_[value]}, attributes);
    } else {
      copier_.bind(value, own_.add(Op::Receive, {}, attributes, {value.type()}).result());
    }
  }

  const Graph& step_;
  const HomeOf& homeOf_;
  Mesh mesh_;
  Mesh::Position position_;
  std::vector<Facts> facts_;                // By node id.
  std::vector<std::set<int64_t>> readers_;  // By value id: the other stages that need it.
  Graph own_;
  GraphCopier copier_;
  int64_t transfers_ = 0;
};

}  // namespace

Graph takeStage(const Graph& step, const HomeOf& homeOf, const Mesh& mesh, const Mesh::Position& position) {
  return StageTaker(step, homeOf, mesh, position).run();
}

}  // namespace onnxfit
