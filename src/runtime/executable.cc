#include "runtime/executable.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "ir/verify.h"

namespace onnxfit {
namespace {

class RunScope {
 public:
  explicit RunScope(Backend& backend) : backend_(backend) { backend_.beginRun(); }
  RunScope(const RunScope&) = delete;
  RunScope& operator=(const RunScope&) = delete;
  ~RunScope() { backend_.endRun(); }

 private:
  Backend& backend_;
};

}  // namespace

Executable::Executable(const Graph& graph, Workspace& workspace)
    : workspace_(workspace), program_(assignLayouts(graph, workspace.backend().layoutRules())) {
  verify(program_.graph);
  Backend& backend = workspace.backend();
  const Schedule order = schedule(program_);
  const MemoryPlan plan = planMemory(program_, order, std::bind_front(&Backend::canOverwrite, &backend));
  scratchOffset_ = arenaBytes_ = plan.arenaBytes;
  constants_ = backend.allocate(plan.constantBytes);
  bindLeavesAndRoots(plan);
  for (const Node* node : order) addStep(*node, plan);
  arguments_.resize(addresses_.size());
  workspace.reserveArena(arenaBytes_);
}

Executable::Address Executable::addressOf(Value value, const MemoryPlan& plan) const {
  const Buffer& buffer = plan.buffers[plan.bufferOf[value.id()]];
  const View& view = program_.viewOf(value);
  const int64_t offset = buffer.offset + view.offset * byteSize(value.dtype());
  if (buffer.space == Buffer::Space::Arena) return {nullptr, offset};
  if (buffer.space == Buffer::Space::Constants) return {constants_.get(), offset};
  const auto& updates = program_.graph.updates;
  const Value whole = view.storage.op() == Op::State
                          ? view.storage
                          : std::ranges::find(updates, buffer.state, &NamedValue::name)->value;
  return {workspace_.state(buffer.state, whole.type()), offset};
}

void Executable::bindLeavesAndRoots(const MemoryPlan& plan) {
  for (const Node* node : program_.graph.nodes()) {
    if (!isLeaf(node->op)) continue;
    const Address address = addressOf(node->result(), plan);
    if (node->op == Op::Input) inputs_.push_back({node->attributes.text("name"), node->types[0], address});
    if (node->op == Op::Constant)
      workspace_.backend().upload(resolve(address), node->attributes.tensor("value").bytes());
  }
  for (const auto& [name, value] : program_.graph.outputs) {
    outputs_.push_back({name, value.type(), addressOf(value, plan)});
  }
  for (const auto& [name, value] : program_.graph.updates) {
    std::byte* state = workspace_.state(name, value.type());
    const Address address = addressOf(value, plan);
    if (address.base != state) lateUpdates_.push_back({state, address, value.type().bytes()});
  }
}

void Executable::addStep(const Node& node, const MemoryPlan& plan) {
  if (std::ranges::all_of(node.types, [](const TensorType& type) { return type.size() == 0; })) return;
  KernelSpec spec{node};
  const size_t firstArgument = addresses_.size();
  for (const Values& values : {node.operands, node.results()}) {
    for (Value value : values) {
      spec.strides.push_back(program_.viewOf(value).strides);
      addresses_.push_back(addressOf(value, plan));
    }
  }
  for (Value result : node.results()) {
    std::vector<bool>& shared = spec.overwrites.emplace_back();
    for (Value operand : node.operands) shared.push_back(plan.bufferOf[operand.id()] == plan.bufferOf[result.id()]);
  }
  steps_.push_back({&node, workspace_.backend().compile(spec), firstArgument});
  arenaBytes_ = std::max(arenaBytes_, scratchOffset_ + steps_.back().kernel->scratchBytes());
}

void Executable::setInput(size_t position, Bytes elements) {
  const Port& port = inputs_.at(position);
  if (std::ssize(elements) != port.type.bytes()) fail("input \"{}\" must be {}", port.name, toString(port.type));
  workspace_.backend().upload(resolve(port.address), elements);
}

void Executable::run() {
  if (boundArena_ != workspace_.arena()) {
    std::ranges::transform(addresses_, arguments_.begin(), [&](Address address) { return resolve(address); });
    boundArena_ = workspace_.arena();
  }
  using Clock = std::chrono::steady_clock;
  timedRuns_ += timed_ ? 1 : 0;
  const RunScope scope(workspace_.backend());
  for (Step& step : steps_) {
    const Clock::time_point start = timed_ ? Clock::now() : Clock::time_point();
    step.kernel->run({&arguments_[step.firstArgument], workspace_.arena() + scratchOffset_});
    if (timed_) step.seconds += std::chrono::duration<double>(Clock::now() - start).count();
  }
  for (const auto& [state, value, bytes] : lateUpdates_) workspace_.backend().copy(state, resolve(value), bytes);
}

void Executable::readOutput(size_t position, Tensor& into) const {
  const Port& port = outputs_.at(position);
  if (into.type() != port.type) fail("output \"{}\" is {}", port.name, toString(port.type));
  workspace_.backend().download({into.data(), into.bytes().size()}, resolve(port.address));
}

NamedTensors Executable::operator()(const NamedTensors& inputs) {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!inputs.contains(inputs_[i].name)) fail("input \"{}\" is missing", inputs_[i].name);
    setInput(i, inputs.at(inputs_[i].name).bytes());
  }
  run();
  NamedTensors results;
  for (size_t i = 0; i < outputs_.size(); ++i) readOutput(i, results[outputs_[i].name] = Tensor(outputs_[i].type));
  return results;
}

std::vector<std::pair<const Node*, double>> Executable::timings() const {
  std::vector<std::pair<const Node*, double>> timings;
  timings.reserve(steps_.size());
  for (const Step& step : steps_) timings.emplace_back(step.node, step.seconds);
  return timings;
}

}  // namespace onnxfit
