#include "plan/memory.h"

#include <algorithm>
#include <map>

#include "ir/collective.h"

namespace onnxfit {
namespace {

using Space = Buffer::Space;

constexpr int64_t kLargestPage = 64 << 10;

class Planner {
 public:
  Planner(const LaidOutGraph& program, const Schedule& schedule, const OverwriteRule& canOverwrite)
      : program_(program),
        schedule_(schedule),
        canOverwrite_(canOverwrite),
        updated_(findUpdatedStates(program)),
        lastRead_(program.graph.valueCount(), -1),
        endOf_(program.graph.nodes().size()) {
    plan_.bufferOf.assign(program.graph.valueCount(), -1);
    for (int step = 0; step < std::ssize(schedule); ++step) {
      for (Value operand : schedule[step]->operands) lastRead_[storageOf(operand)] = step;
      endOf_[schedule[step]->id] = step;
    }
    for (Value root : program.graph.roots()) lastRead_[storageOf(root)] = static_cast<int>(schedule.size());
  }

  MemoryPlan run(const std::map<int, int>& heldUntil, bool offloads) {
    for (const Node* node : program_.graph.nodes()) {
      if (isLeaf(node->op)) placeLeaf(*node);
    }
    for (int step = 0; step < std::ssize(schedule_); ++step) {
      const Node& node = *schedule_[step];
      if (plan_.stagingOf.contains(&node)) continue;
      for (Value result : node.results()) occupy(chooseBuffer(result, step), result, endOf_[node.id]);
      if (isCollective(node.op)) addStaging(node, step);
    }
    for (int id = 0; id < program_.graph.valueCount(); ++id) {
      plan_.bufferOf[id] = plan_.bufferOf[program_.views[id].storage.id()];
    }
    for (Buffer& buffer : plan_.buffers) {
      if (heldUntil.contains(buffer.lastStep)) buffer.lastStep = heldUntil.at(buffer.lastStep);
    }
    findUses();
    for (Buffer& buffer : plan_.buffers) {
      if (offloads && isWorthOffloading(buffer)) {
        buffer.space = Space::Offloaded;
        buffer.bytes = roundUp(buffer.bytes, kLargestPage);
      }
    }
    plan_.arenaBytes = pack(Space::Arena);
    plan_.offloadedBytes = pack(Space::Offloaded);
    return std::move(plan_);
  }

 private:
  int storageOf(Value value) const { return program_.viewOf(value).storage.id(); }

  int newBuffer(Buffer buffer, Value value) {
    buffer.bytes = roundUp(value.type().bytes(), kAlignment);
    plan_.buffers.push_back(std::move(buffer));
    tenants_.push_back(value);
    return static_cast<int>(plan_.buffers.size()) - 1;
  }

  void occupy(int buffer, Value value, int step) {
    plan_.bufferOf[value.id()] = buffer;
    plan_.buffers[buffer].lastStep = std::max(lastRead_[value.id()], step);
    tenants_[buffer] = value;
  }

  int stateBuffer(const std::string& name, Value value) {
    if (!states_.contains(name)) states_[name] = newBuffer({.space = Space::State, .state = name}, value);
    return states_[name];
  }

  void placeLeaf(const Node& leaf) {
    const Value value = leaf.result();
    if (leaf.op == Op::State) return occupy(stateBuffer(leaf.attributes.text("name"), value), value, -1);
    if (leaf.op == Op::Input) return occupy(newBuffer({}, value), value, -1);
    occupy(newBuffer({.space = Space::Constants, .offset = plan_.constantBytes}, value), value, -1);
    plan_.constantBytes += plan_.buffers.back().bytes;
  }

  void addStaging(const Node& collective, int step) {
    plan_.stagingOf[&collective] = static_cast<int>(plan_.buffers.size());
    plan_.buffers.push_back({.bytes = roundUp(stagingBytes(collective), kAlignment),
                             .firstStep = step,
                             .lastStep = endOf_[collective.id],
                             .isCommunicated = true});
    tenants_.emplace_back();
    for (const Values& values : {collective.operands, collective.results()}) {
      for (Value value : values) plan_.buffers[plan_.bufferOf[storageOf(value)]].isCommunicated = true;
    }
  }

  /// Whether another node uses the buffer once this one has started.
  bool isNeededAfter(int buffer, const Node& node, int step) const {
    const auto readsBuffer = [&](const Node* other) {
      return std::ranges::count(other->operands, tenants_[buffer].id(), [&](Value x) { return storageOf(x); }) > 0;
    };
    const int end = endOf_[node.id];
    return plan_.buffers[buffer].lastStep > end ||
           (end > step && std::any_of(&schedule_[step + 1], &schedule_[end], readsBuffer));
  }

  bool canOverwrite(const Node& node, size_t operand, size_t result) const {
    return isCollective(node.op) ? node.op == Op::AllReduce && operand == result : canOverwrite_(node, operand, result);
  }

  /// Whether `result` may overwrite the value that is in the buffer now.
  bool canTakeOver(int buffer, Value result, int step) const {
    const Node& node = result.node();
    const Value tenant = tenants_[buffer];
    if (&tenant.node() == &node && tenant != result) return false;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Value operand = node.operands[i];
      const View& view = program_.viewOf(operand);
      if (view.storage != tenant) continue;
      if (!canOverwrite(node, i, result.index())) return false;
      const bool coincide = operand.shape() == result.shape() && view.offset == 0 &&
                            byteSize(operand.dtype()) == byteSize(result.dtype()) &&
                            sameStrides(result.shape(), view.strides, program_.viewOf(result).strides);
      if (!coincide) return false;
    }
    return !isNeededAfter(buffer, node, step);
  }

  int chooseBuffer(Value result, int step) {
    if (const std::string* name = updated_[result.id()]) {
      const int buffer = stateBuffer(*name, result);
      if (canTakeOver(buffer, result, step)) return buffer;
    }
    for (Value operand : result.node().operands) {
      if (operand.shape() != result.shape()) continue;
      const int buffer = plan_.bufferOf[storageOf(operand)];
      if (plan_.buffers[buffer].space == Space::Arena && canTakeOver(buffer, result, step)) return buffer;
    }
    return newBuffer({.firstStep = step}, result);
  }

  void findUses() {
    for (int step = 0; step < std::ssize(schedule_); ++step) {
      for (const Values& values : {schedule_[step]->operands, schedule_[step]->results()}) {
        for (const Value value : values) plan_.buffers[plan_.bufferOf[value.id()]].uses.push_back(step);
      }
    }
  }

  bool isWorthOffloading(const Buffer& buffer) const {
    const auto isLongWait = [&](int step, int next) {
      return next - step > std::max<int64_t>(16, std::ssize(schedule_) / 16);
    };
    return buffer.space == Space::Arena && buffer.bytes >= kLargestPage && !buffer.isCommunicated &&
           std::ranges::adjacent_find(buffer.uses, isLongWait) != buffer.uses.end();
  }

  /// Places the largest buffers first, each in the lowest gap among the buffers that are live at the same time.
  int64_t pack(Space space) {
    int64_t bytes = 0;
    std::vector<Buffer*> waiting;
    for (Buffer& buffer : plan_.buffers) {
      if (buffer.space == space) waiting.push_back(&buffer);
    }
    std::ranges::stable_sort(waiting, std::greater(), &Buffer::bytes);
    std::vector<const Buffer*> byOffset;
    for (Buffer* buffer : waiting) {
      for (const Buffer* other : byOffset) {
        if (other->lastStep < buffer->firstStep || buffer->lastStep < other->firstStep) continue;
        if (buffer->offset + buffer->bytes <= other->offset) break;
        buffer->offset = std::max(buffer->offset, other->offset + other->bytes);
      }
      byOffset.insert(std::ranges::upper_bound(byOffset, buffer->offset, {}, &Buffer::offset), buffer);
      bytes = std::max(bytes, buffer->offset + buffer->bytes);
    }
    return bytes;
  }

  const LaidOutGraph& program_;
  const Schedule& schedule_;
  const OverwriteRule& canOverwrite_;
  std::vector<const std::string*> updated_;
  std::vector<int> lastRead_;  // By storage id.
  std::vector<int> endOf_;     // By node id: its step, or the one at which it finishes.
  std::map<std::string, int> states_;
  Values tenants_;  // By buffer: what was put there last.
  MemoryPlan plan_;
};

}  // namespace

MemoryPlan planMemory(const LaidOutGraph& program, const Schedule& schedule, const OverwriteRule& canOverwrite,
                      const std::map<int, int>& heldUntil, bool offloads) {
  return Planner(program, schedule, canOverwrite).run(heldUntil, offloads);
}

}  // namespace onnxfit
