#pragma once

#include <memory>
#include <span>

#include "plan/memory.h"

namespace onnxfit {

/// A node with its tensors' strides: all that a back end needs to make a kernel.
struct KernelSpec {
  const Node& node;
  std::vector<Ints> strides;  ///< Of the operands, then of the results.
  /// For each result, whether it shares its memory with each operand.
  std::vector<std::vector<bool>> overwrites;

  size_t resultSlot(size_t result = 0) const { return node.operands.size() + result; }
};

/// The addresses of a kernel's operands and results, in the order of its spec.
struct KernelArguments {
  std::byte* const* tensors;
  std::byte* scratch;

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
  /// Allocates nothing.
  virtual void run(const KernelArguments& arguments) = 0;
};

using DeviceMemory = std::shared_ptr<std::byte>;

/// A device: its memory, its kernels, and what it would like from the passes.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Filled with zeros.
  virtual DeviceMemory allocate(int64_t bytes) = 0;
  virtual void upload(std::byte* to, Bytes from) = 0;
  virtual void download(std::span<std::byte> to, const std::byte* from) = 0;
  virtual void copy(std::byte* to, const std::byte* from, int64_t bytes) = 0;

  /// False for a back end that should see the graph as it was imported, without the optional passes.
  virtual bool wantsOptimisation() const = 0;
  /// A composite without a kernel is decomposed. Any other node without one runs on the oracle.
  virtual bool hasKernel(const Node& node) const = 0;
  virtual bool canFuse(const Node& node) const = 0;
  virtual bool canOverwrite(const Node& node, size_t operand, size_t result) const = 0;
  virtual LayoutRules layoutRules() const = 0;

  virtual std::unique_ptr<Kernel> compile(const KernelSpec& spec) = 0;

  /// Called around the kernels of each run.
  virtual void beginRun() {}
  virtual void endRun() noexcept {}
};

}  // namespace onnxfit
