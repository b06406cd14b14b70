#pragma once

#include <functional>
#include <memory>
#include <span>

#include "plan/memory.h"
#include "plan/passes.h"

namespace onnxfit {

class Communicator;

/// A node with its tensors' strides: all that a back end needs to make a kernel.
struct KernelSpec {
  const Node& node;
  std::vector<Ints> strides;  ///< Of the operands, then of the results.
  /// For each result, whether it shares its memory with each operand.
  std::vector<std::vector<bool>> overwrites;
  /// Like the strides: how many bytes each tensor starts after an address that is a multiple of kAlignment.
  Ints offsets;

  size_t resultSlot(size_t result = 0) const { return node.operands.size() + result; }
};

/// The addresses of a kernel's operands and results, in the order of its spec.
struct KernelArguments {
  std::byte* const* tensors;
  std::byte* scratch;
  std::byte* prepared = nullptr;  ///< What `Kernel::prepare` has written, if anyone keeps that.

  template <class T>
  T* get(size_t slot) const {
    return reinterpret_cast<T*>(tensors[slot]);
  }
  float* floats(size_t slot) const { return get<float>(slot); }
};

class Kernel {
 public:
  virtual ~Kernel() = default;

  /// Working memory that `run` needs. It holds nothing from one kernel to the next.
  virtual int64_t scratchBytes() const { return 0; }

  /// Work on one operand that a kernel repeats in every run, unless its caller keeps the result.
  struct Preparation {
    size_t operand;
    int64_t bytes;
    std::string form;  ///< Kernels with the same form of the same operand can share it.
  };
  virtual std::optional<Preparation> preparation() const { return std::nullopt; }
  virtual void prepare(const KernelArguments& /*arguments*/) {}

  /// Allocates nothing.
  virtual void run(const KernelArguments& arguments) = 0;
};

/// Runs one collective node, under the contract of `Communicator::start` and `finish`.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual void connect() {}
  /// The scratch memory is the node's staging buffer.
  virtual void start(const KernelArguments& arguments) = 0;
  virtual void finish() = 0;
};

/// Runs the kernels and collectives of a whole run again, on the same addresses.
using Replay = std::function<void()>;

using DeviceMemory = std::shared_ptr<std::byte>;

/// A device: its memory, its kernels, and what it wants from the passes. It works in the order of the calls, but may be
/// asynchronous. Only `download` and `wait` synchronise, and they throw the error of a kernel that has failed.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Filled with zeros.
  virtual DeviceMemory allocate(int64_t bytes) = 0;
  virtual void upload(std::byte* to, Bytes from) = 0;
  virtual void download(std::span<std::byte> to, const std::byte* from) = 0;
  virtual void copy(std::byte* to, const std::byte* from, int64_t bytes) = 0;
  /// A hint that these tensors will be uploaded after the work that is under way. It replaces the last such hint.
  virtual void expectUploads(const NamedTensors& /*tensors*/) {}
  /// Hands the device the kernels that the back end has been holding back to join them with later ones.
  virtual void submit() {}
  virtual void wait() {}
  /// Whether the host has time to spare while a run is under way.
  virtual bool isAsynchronous() const { return false; }
  /// Whether its kernels can read an input where the caller has it.
  virtual bool readsHostMemory() const { return false; }

  /// False for a back end that should see the graph as it was imported, without the optional passes.
  virtual bool wantsOptimisation() const = 0;
  /// A composite without a kernel is decomposed. Any other node without one runs on the oracle, or is refused.
  virtual bool hasKernel(const Node& node) const = 0;
  virtual bool canFuse(const Node& node) const = 0;
  virtual bool canOverwrite(const Node& node, size_t operand, size_t result) const = 0;
  virtual LayoutRules layoutRules() const = 0;
  /// Whether attention should work on packed rows. Otherwise it gets whole sequences, trimmed to the batch's longest.
  virtual bool packsAttention() const { return false; }
  /// Whether, with `--precision bf16`, the device would take a convolution or an attention node in bfloat16 too.
  virtual bool wantsRounded(const Node& /*node*/) const { return false; }
  /// Whether its kernels go by {factors}.
  virtual bool roundsFactors() const { return false; }
  /// How many parts of a loop's rows it would like to run side by side. 0 if it needs loops unrolled.
  virtual int64_t loopParts() const { return 0; }
  virtual ChunkLimits chunkLimits() const { return {}; }
  virtual bool accumulatesInProducts() const { return false; }
  /// For each kind of work that it has had to do in a much slower way than usual so far: a sentence on the first node.
  virtual std::vector<std::string> slowPaths() const { return {}; }
  /// Whether many nodes like this one cost less if they stand together in the schedule.
  virtual bool launchesTogether(const Node& /*node*/) const { return false; }

  virtual std::unique_ptr<Kernel> compile(const KernelSpec& spec) = 0;
  /// By default the communicator moves the tensors, which must then be in host memory.
  virtual std::unique_ptr<Exchange> prepare(const KernelSpec& collective, Communicator& communicator);
  /// Called by all ranks at once, before a run that has collectives and is new to any of them.
  virtual void connect(Communicator& /*communicator*/) {}
  /// Records the calls that `run` makes instead of doing them. A device that cannot record skips `run`, and gives null.
  virtual Replay record(const std::function<void()>& /*run*/) { return {}; }

  /// Called around the kernels of each run.
  virtual void beginRun() {}
  virtual void endRun() noexcept {}
};

}  // namespace onnxfit
