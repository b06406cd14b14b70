// A loop runs its body as a program of its own, whose operands and results slide along their tensors from turn to turn.
#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "backends/cpu/backend.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/threads.h"
#include "ir/builder.h"
#include "ir/loop.h"
#include "ir/rewrite.h"
#include "runtime/program.h"

namespace onnxfit::cpu {
namespace {

/// Kernels read a State and write an update where it lies. Each is named by its slot in the Scan.
Graph withSlotsAsStates(const Graph& body, size_t operands) {
  Graph graph = rewrite(body, [](const Node& node) {
    return node.op == Op::Input ? Values{state(*node.graph, node.attributes.text("name"), node.types[0])} : Values();
  });
  for (const NamedValue& output : std::exchange(graph.outputs, {}))
    graph.updates.push_back({std::to_string(operands + graph.updates.size()), output.value});
  return graph;
}

/// Some of a loop's rows, through all its turns.
class LoopPart {
 public:
  LoopPart(const Node& node, const LoopParts& parts, size_t part, Backend& backend)
      : scan_(node),
        firstResult_(node.operands.size()),
        arena_(firstResult_ + node.types.size()),
        program_(withSlotsAsStates(*parts.bodies[part], firstResult_), backend),
        constants_(program_.memory.constantBytes),
        bases_(arena_ + 2),
        scratchBytes_(program_.memory.arenaBytes + roundUp(program_.scratchBytes, kAlignment)) {
    for (size_t slot = 0; slot < arena_; ++slot) {
      const bool isResult = slot >= firstResult_;
      const bool slides = isResult ? slot - firstResult_ >= scan_.carried : scan_.isScanned(slot);
      const int64_t bytes = (isResult ? node.types[slot - firstResult_] : node.operands[slot].type()).bytes();
      const int64_t turnBytes = slides ? bytes / scan_.turns : bytes;
      slots_.push_back(
          {parts.isSplit[slot] * turnBytes / parts.bounds.back() * parts.bounds[part], slides ? turnBytes : 0});
    }
    for (const Node* leaf : program_.graph().nodes()) {
      if (leaf->op == Op::Constant)
        copyBytes(leaf->attributes.tensor("value").bytes(), constants_.data() + addressOf(leaf->result()).offset);
    }
    for (const Program::Step& step : program_.steps) addCall(step);
    arguments_.resize(addresses_.size());
    for (const auto& [name, value] : program_.graph().updates) {
      const size_t slot = std::stoul(name);
      const int64_t bytes = value.type().bytes();
      if (addressOf(value).base != slot) copies_.push_back({slot, addressOf(value), bytes});
      if (slot - firstResult_ < scan_.carried) spares_.push_back({reserve(bytes), reserve(bytes)});
    }
  }

  int64_t scratchBytes() const { return scratchBytes_; }

  void run(std::byte* const* tensors, std::byte* scratch) {
    bases_[arena_] = scratch;
    bases_[arena_ + 1] = constants_.data();
    for (int64_t turn = 0; turn < scan_.turns; ++turn) {
      for (size_t slot = 0; slot < arena_; ++slot)
        bases_[slot] = tensors[slot] + slots_[slot].offset + scan_.timeOf(turn) * slots_[slot].stride;
      for (size_t i = 0; i < spares_.size(); ++i) {
        if (turn > 0) bases_[i] = scratch + spares_[i][turn % 2];
        if (turn + 1 < scan_.turns) bases_[firstResult_ + i] = scratch + spares_[i][(turn + 1) % 2];
      }
      for (size_t i = 0; i < addresses_.size(); ++i) arguments_[i] = resolve(addresses_[i]);
      for (const auto& [kernel, firstArgument, prepared] : calls_) {
        const KernelArguments arguments = {&arguments_[firstArgument], scratch + program_.memory.arenaBytes,
                                           prepared ? scratch + *prepared : nullptr};
        if (prepared && turn == 0) kernel->prepare(arguments);
        kernel->run(arguments);
      }
      for (const auto& [slot, from, bytes] : copies_) std::memcpy(bases_[slot], resolve(from), bytes);
    }
  }

 private:
  /// `base` counts the Scan's slots, and then the arena and the constants.
  struct Address {
    size_t base;
    int64_t offset;
  };

  struct Slot {
    int64_t offset;  ///< Of this part's rows.
    int64_t stride;  ///< From one time to the next.
  };

  struct Call {
    Kernel* kernel;
    size_t firstArgument;
    std::optional<int64_t> prepared;  ///< In the scratch memory.
  };

  /// A result that was written to another slot.
  struct Copy {
    size_t slot;
    Address from;
    int64_t bytes;
  };

  std::byte* resolve(Address address) const { return bases_[address.base] + address.offset; }
  int64_t reserve(int64_t bytes) { return std::exchange(scratchBytes_, scratchBytes_ + roundUp(bytes, kAlignment)); }

  Address addressOf(Value value) const {
    const Buffer& buffer = program_.memory.buffers[program_.memory.bufferOf[value.id()]];
    const int64_t offset = buffer.offset + program_.laidOut.viewOf(value).offset * byteSize(value.dtype());
    if (buffer.space == Buffer::Space::State) return {std::stoul(buffer.state), offset};
    return {buffer.space == Buffer::Space::Arena ? arena_ : arena_ + 1, offset};
  }

  void addCall(const Program::Step& step) {
    Call& call = calls_.emplace_back(Call{step.kernel.get(), addresses_.size()});
    for (const Values& values : {step.node->operands, step.node->results()}) {
      for (const Value value : values) addresses_.push_back(addressOf(value));
    }
    const std::optional<Kernel::Preparation> preparation = step.kernel->preparation();
    if (!preparation) return;
    const size_t base = addresses_[call.firstArgument + preparation->operand].base;
    if (base < firstResult_ && scan_.isInvariant(base)) call.prepared = reserve(preparation->bytes);
  }

  Scan scan_;
  size_t firstResult_;
  size_t arena_;
  Program program_;
  std::vector<std::byte> constants_;
  std::vector<std::byte*> bases_;
  int64_t scratchBytes_;
  std::vector<Slot> slots_;
  std::vector<Address> addresses_;
  std::vector<std::byte*> arguments_;
  std::vector<Call> calls_;
  std::vector<Copy> copies_;
  std::vector<std::array<int64_t, 2>> spares_;  // The two places between which each carried value alternates.
};

class ScanKernel final : public Kernel {
 public:
  ScanKernel(const KernelSpec& spec, int threads) {
    const LoopParts parts(spec.node);
    backend_ = makeCpuBackend(parts.bodies.size() > 1 ? 1 : threads);
    for (size_t i = 0; i < parts.bodies.size(); ++i) {
      parts_.push_back(std::make_unique<LoopPart>(spec.node, parts, i, *backend_));
      partBytes_ = std::max(partBytes_, parts_.back()->scratchBytes());
    }
    failures_.resize(parts_.size());
  }

  int64_t scratchBytes() const override { return std::ssize(parts_) * partBytes_; }

  void run(const KernelArguments& arguments) override {
    if (parts_.size() == 1) return parts_[0]->run(arguments.tensors, arguments.scratch);
    const Pool pool = currentPool();
    parallelTasks(std::ssize(parts_), [&](int64_t part, int /*thread*/) {
      const ThreadCountScope alone(1, pool);
      try {
        parts_[part]->run(arguments.tensors, arguments.scratch + part * partBytes_);
        failures_[part] = nullptr;
      } catch (...) {
        failures_[part] = std::current_exception();
      }
    });
    for (const std::exception_ptr& failure : failures_) {
      if (failure) std::rethrow_exception(failure);
    }
  }

 private:
  std::unique_ptr<Backend> backend_;
  std::vector<std::unique_ptr<LoopPart>> parts_;
  std::vector<std::exception_ptr> failures_;
  int64_t partBytes_ = 0;
};

bool accepts(const Node& node) { return node.op == Op::Scan; }

}  // namespace

const KernelFamily kScanKernels = {accepts, makeKernel<ScanKernel>, everySlot<Form::RowMajor>};

}  // namespace onnxfit::cpu
