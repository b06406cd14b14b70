#include "plan/memory.h"

#include <algorithm>
#include <map>

namespace onnxfit {
namespace {

using Space = Buffer::Space;

class Planner {
 public:
  Planner(const LaidOutGraph& program, const Schedule& schedule, const OverwriteRule& canOverwrite)
      : program_(program),
        schedule_(schedule),
        canOverwrite_(canOverwrite),
        updated_(findUpdatedStates(program)),
        lastRead_(program.graph.valueCount(), -1) {
    plan_.bufferOf.assign(program.graph.valueCount(), -1);
    for (int step = 0; step < std::ssize(schedule); ++step) {
      for (Value operand : schedule[step]->operands) lastRead_[storageOf(operand)] = step;
    }
    for (Value root : program.graph.roots()) lastRead_[storageOf(root)] = static_cast<int>(schedule.size());
  }

  MemoryPlan run() {
    for (const Node* node : program_.graph.nodes()) {
      if (isLeaf(node->op)) placeLeaf(*node);
    }
    for (int step = 0; step < std::ssize(schedule_); ++step) {
      for (Value result : schedule_[step]->results()) occupy(chooseBuffer(result, step), result, step);
    }
    for (int id = 0; id < program_.graph.valueCount(); ++id) {
      plan_.bufferOf[id] = plan_.bufferOf[program_.views[id].storage.id()];
    }
    packArena();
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

  /// Whether `result` may go where the buffer's present tenant is.
  bool canTakeOver(int buffer, Value result, int step) const {
    const Node& node = result.node();
    const Value tenant = tenants_[buffer];
    if (plan_.buffers[buffer].lastStep > step || (&tenant.node() == &node && tenant != result)) return false;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Value operand = node.operands[i];
      const View& view = program_.viewOf(operand);
      if (view.storage != tenant) continue;
      const bool coincide = operand.shape() == result.shape() && view.offset == 0 &&
                            byteSize(operand.dtype()) == byteSize(result.dtype()) &&
                            sameStrides(result.shape(), view.strides, program_.viewOf(result).strides);
      if (!coincide || !canOverwrite_(node, i, result.index())) return false;
    }
    return true;
  }

  int chooseBuffer(Value result, int step) {
    if (const std::string* name = updated_[result.id()]) {
      const int buffer = stateBuffer(*name, result);
      if (canTakeOver(buffer, result, step)) return buffer;
    }
    for (Value operand : result.node().operands) {
      const int buffer = plan_.bufferOf[storageOf(operand)];
      if (plan_.buffers[buffer].space == Space::Arena && canTakeOver(buffer, result, step)) return buffer;
    }
    return newBuffer({.firstStep = step}, result);
  }

  /// Largest first, each in the lowest gap among the buffers that are live at the same time.
  void packArena() {
    std::vector<Buffer*> waiting;
    for (Buffer& buffer : plan_.buffers) {
      if (buffer.space == Space::Arena) waiting.push_back(&buffer);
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
      plan_.arenaBytes = std::max(plan_.arenaBytes, buffer->offset + buffer->bytes);
    }
  }

  const LaidOutGraph& program_;
  const Schedule& schedule_;
  const OverwriteRule& canOverwrite_;
  std::vector<const std::string*> updated_;
  std::vector<int> lastRead_;  // By storage id.
  std::map<std::string, int> states_;
  Values tenants_;  // By buffer: what was put there last.
  MemoryPlan plan_;
};

}  // namespace

MemoryPlan planMemory(const LaidOutGraph& program, const Schedule& schedule, const OverwriteRule& canOverwrite) {
  return Planner(program, schedule, canOverwrite).run();
}

}  // namespace onnxfit
