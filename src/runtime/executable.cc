#include "runtime/executable.h"

#include <algorithm>

#include "base/error.h"
#include "base/pages.h"
#include "base/random.h"
#include "plan/paging.h"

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

uint64_t fingerprintOf(const std::vector<const Node*>& collectives) {
  uint64_t hash = 0;
  for (const Node* node : collectives) {
    hash = mixBits(hash + node->attributes.hash() + static_cast<uint64_t>(node->op));
    for (size_t i = 0; i < node->operands.size(); ++i) hash = mixBits(hash + wholeType(*node, i).bytes());
  }
  return hash;
}

}  // namespace

Executable::Executable(const Graph& graph, Workspace& workspace, Communicator* communicator,
                       std::optional<uint64_t> fingerprint)
    : workspace_(workspace),
      communicator_(communicator),
      program_(graph, workspace.backend(), workspace.offloads()),
      constants_(workspace.backend().allocate(program_.memory.constantBytes)),
      fingerprint_(fingerprint.value_or(fingerprintOf(program_.collectives()))) {
  bindLeavesAndRoots();
  for (const Program::Step& step : program_.steps) addCall(step);
  arguments_.resize(addresses_.size());
  planLoans();
  planPaging();
  workspace.reserveArena(arenaBytes(), program_.memory.offloadedBytes);
}

Executable::Address Executable::addressOf(Value value) const {
  const Buffer& buffer = program_.memory.buffers[program_.memory.bufferOf[value.id()]];
  const View& view = program_.laidOut.viewOf(value);
  const int64_t offset = buffer.offset + view.offset * byteSize(value.dtype());
  if (buffer.space == Buffer::Space::Arena) return {nullptr, offset};
  if (buffer.space == Buffer::Space::Offloaded) return {nullptr, offset, true};
  if (buffer.space == Buffer::Space::Constants) return {constants_.get(), offset};
  const Value whole = view.storage.op() == Op::State
                          ? view.storage
                          : std::ranges::find(graph().updates, buffer.state, &NamedValue::name)->value;
  return {workspace_.state(buffer.state, whole.type()), offset};
}

void Executable::bindLeavesAndRoots() {
  for (const Node* node : graph().nodes()) {
    if (!isLeaf(node->op)) continue;
    const Address address = addressOf(node->result());
    if (node->op == Op::Input) inputs_.push_back({node->attributes.text("name"), node->types[0], address});
    if (node->op == Op::Constant)
      workspace_.backend().upload(resolve(address), node->attributes.tensor("value").bytes());
  }
  for (const auto& [name, value] : graph().outputs) outputs_.push_back({name, value.type(), addressOf(value)});
  for (const auto& [name, value] : graph().updates) {
    std::byte* state = workspace_.state(name, value.type());
    const Address address = addressOf(value);
    if (address.base != state) lateUpdates_.push_back({state, address, value.type().bytes()});
  }
}

void Executable::addCall(const Program::Step& step) {
  const Node& node = *step.node;
  Call call{.firstArgument = addresses_.size()};
  for (const Values& values : {node.operands, node.results()}) {
    for (Value value : values) addresses_.push_back(addressOf(value));
  }
  const MemoryPlan& memory = program_.memory;
  call.lastArgument = addresses_.size();
  addresses_.push_back(
      {nullptr, isCollective(node.op) ? memory.buffers[memory.stagingOf.at(&node)].offset : memory.arenaBytes});
  if (isCollective(node.op)) {
    if (communicator_ == nullptr) fail("a graph with collectives needs a communicator");
    std::unique_ptr<Exchange>& exchange = exchanges_[&node];
    if (!exchange) exchange = workspace_.backend().prepare(program_.specOf(node), *communicator_);
    call.exchange = exchange.get();
  }
  if (const auto form = program_.stateFormOf(step))
    call.prepared = workspace_.prepared(form->state, form->name, form->bytes);
  calls_.push_back(call);
}

void Executable::planLoans() {
  const MemoryPlan& memory = program_.memory;
  std::map<int, size_t> inputIn;  // By buffer.
  for (const Node* node : graph().nodes()) {
    if (node->op == Op::Input) inputIn.emplace(memory.bufferOf[node->firstValueId], inputIn.size());
  }
  loans_.resize(inputs_.size());
  if (!workspace_.backend().readsHostMemory()) return;
  for (const Program::Step& step : program_.steps) {
    for (const Value result : step.node->results()) inputIn.erase(memory.bufferOf[result.id()]);
  }
  for (size_t i = 0; i < calls_.size(); ++i) {
    const Values& operands = program_.steps[i].node->operands;
    for (size_t slot = 0; slot < operands.size(); ++slot) {
      const int buffer = memory.bufferOf[operands[slot].id()];
      if (inputIn.contains(buffer) && !memory.buffers[buffer].isCommunicated)
        loans_[inputIn[buffer]].arguments.push_back(calls_[i].firstArgument + slot);
    }
  }
}

void Executable::planPaging() {
  // Far enough ahead for a disk to keep up.
  constexpr size_t kStepsAhead = 8;
  const MemoryPlan& memory = program_.memory;
  const auto callAt = [&](int place) { return std::min(program_.stepAt[place], calls_.size() - 1); };
  for (const auto& [index, first, last] : planResidences(memory, std::bind_front(&Workspace::isPaged, &workspace_))) {
    const Buffer& buffer = memory.buffers[index];
    if (calls_.empty()) return;
    const bool isState = buffer.space == Buffer::Space::State;
    const Bytes state = isState ? workspace_.memoryOf(buffer.state) : Bytes();
    const Pages pages = isState ? Pages{{const_cast<std::byte*>(state.data()), 0}, std::ssize(state)}
                                : Pages{{nullptr, buffer.offset, true}, buffer.bytes};
    if (isState || first > buffer.firstStep)
      calls_[callAt(first) - std::min(callAt(first), kStepsAhead)].fetchedBefore.push_back(pages);
    calls_[callAt(last)].droppedAfter.push_back(pages);
  }
}

void Executable::setInput(size_t position, Bytes elements) {
  const Port& port = inputs_.at(position);
  if (std::ssize(elements) != port.type.bytes()) fail("input \"{}\" must be {}", port.name, toString(port.type));
  workspace_.backend().upload(resolve(port.address), elements);
  loans_[position].elements = nullptr;
}

void Executable::bindArguments() {
  if (const decltype(boundArenas_) arenas = {workspace_.arena(), workspace_.offloadedArena()}; boundArenas_ != arenas) {
    std::ranges::transform(addresses_, arguments_.begin(), [&](Address address) { return resolve(address); });
    boundArenas_ = arenas;
    replay_ = {};
  }
  for (size_t i = 0; i < loans_.size(); ++i) {
    const Address own = inputs_[i].address;
    std::byte* start = loans_[i].elements != nullptr ? const_cast<std::byte*>(loans_[i].elements) : resolve(own);
    for (const size_t argument : loans_[i].arguments)
      arguments_[argument] = start + (addresses_[argument].offset - own.offset);
  }
}

void Executable::runStep(const Program::Step& step, const Call& call) {
  const KernelArguments arguments{&arguments_[call.firstArgument], arguments_[call.lastArgument],
                                  call.prepared ? call.prepared->memory.get() : nullptr};
  if (call.prepared && !std::exchange(call.prepared->isCurrent, true)) step.kernel->prepare(arguments);
  switch (step.kind) {
    case Program::Step::Kind::Kernel: return step.kernel->run(arguments);
    case Program::Step::Kind::Start: return call.exchange->start(arguments);
    case Program::Step::Kind::Finish: return call.exchange->finish();
  }
}

void Executable::runSteps() {
  // After a kernel has failed, the collectives still run, because the other replicas are waiting in them.
  std::exception_ptr failure;
  for (size_t i = 0; i < calls_.size(); ++i) {
    const Program::Step& step = program_.steps[i];
    if (failure && step.kernel) continue;
    Call& call = calls_[i];
    if (timed_) call.start = Clock::now();
    try {
      for (const auto& [start, bytes] : call.fetchedBefore) fetchPages({resolve(start), static_cast<size_t>(bytes)});
      runStep(step, call);
      for (const auto& [start, bytes] : call.droppedAfter) dropPages({resolve(start), static_cast<size_t>(bytes)});
      if (timed_ && step.kernel) workspace_.backend().wait();
    } catch (...) {
      if (!step.kernel) throw;
      failure = std::current_exception();
    }
    if (!exchanges_.empty()) communicator_->progress();
    if (!timed_) continue;
    call.end = Clock::now();
    call.seconds += std::chrono::duration<double>(call.end - call.start).count();
  }
  workspace_.backend().submit();
  if (failure) std::rethrow_exception(failure);
}

void Executable::run(const std::function<void()>& meanwhile) {
  Backend& backend = workspace_.backend();
  bindArguments();
  timedRuns_ += timed_ ? 1 : 0;
  const RunScope scope(backend);
  const bool communicates = !exchanges_.empty();
  // Libraries set themselves up in the first run, in ways that cannot be recorded. NCCL wants all ranks to record
  // and replay alike, so the least ready one decides.
  enum Way : int64_t { kReplay, kRecord, kEager, kFirst };
  const Way own = !hasRun_ ? kFirst : timed_ ? kEager : replay_ ? kReplay : kRecord;
  const int64_t way = communicates ? communicator_->checkIn(fingerprint_, own) : own;
  if (way == kFirst && communicates) {
    backend.connect(*communicator_);
    for (const Call& call : calls_) {
      if (call.exchange != nullptr) call.exchange->connect();
    }
  }
  if (way == kRecord) replay_ = backend.record([this] { runSteps(); });
  (way <= kRecord && replay_) ? replay_() : runSteps();
  hasRun_ = true;
  if (meanwhile) meanwhile();
  // Wait for errors first. Otherwise a State could take a failed run's result, or a replica use what a failed one sent.
  if (communicates || !lateUpdates_.empty()) backend.wait();
  if (communicates) communicator_->checkIn(fingerprint_);
  for (const auto& [state, value, bytes] : lateUpdates_) backend.copy(state, resolve(value), bytes);
}

void Executable::readOutput(size_t position, Tensor& into) const {
  const Port& port = outputs_.at(position);
  if (into.type() != port.type) fail("output \"{}\" is {}", port.name, toString(port.type));
  workspace_.backend().download({into.data(), into.bytes().size()}, resolve(port.address));
}

NamedTensors Executable::operator()(const NamedTensors& inputs, const std::function<void()>& meanwhile) {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!inputs.contains(inputs_[i].name)) fail("input \"{}\" is missing", inputs_[i].name);
    const Bytes elements = inputs.at(inputs_[i].name).bytes();
    const bool isAligned = reinterpret_cast<uintptr_t>(elements.data()) % byteSize(inputs_[i].type.dtype) == 0;
    if (!loans_[i].arguments.empty() && isAligned && std::ssize(elements) == inputs_[i].type.bytes()) {
      loans_[i].elements = elements.data();
    } else {
      setInput(i, elements);
    }
  }
  run(meanwhile);
  NamedTensors results;
  for (size_t i = 0; i < outputs_.size(); ++i) readOutput(i, results[outputs_[i].name] = Tensor(outputs_[i].type));
  return results;
}

void Executable::forgetTimings() {
  timedRuns_ = 0;
  for (Call& call : calls_) call.seconds = 0;
}

std::vector<std::pair<const Node*, double>> Executable::timings() const {
  std::vector<std::pair<const Node*, double>> timings;
  timings.reserve(calls_.size());
  for (size_t i = 0; i < calls_.size(); ++i) timings.emplace_back(program_.steps[i].node, calls_[i].seconds);
  return timings;
}

std::vector<Executable::Span> Executable::lastRun() const {
  std::vector<Span> spans;
  spans.reserve(calls_.size());
  for (size_t i = 0; i < calls_.size(); ++i) spans.push_back({program_.steps[i], calls_[i].start, calls_[i].end});
  return spans;
}

}  // namespace onnxfit
