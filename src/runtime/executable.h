#pragma once

#include "runtime/workspace.h"

namespace onnxfit {

/// A graph compiled to a flat list of kernel calls on fixed addresses.
class Executable {
 public:
  /// `offset` bytes into `base`, or into the arena if that is null.
  struct Address {
    std::byte* base;
    int64_t offset;
  };
  /// An Input or an output. Callers find theirs by name once, and by position from then on.
  struct Port {
    std::string name;
    TensorType type;
    Address address;
  };

  /// Lays the graph out, schedules it, plans its memory and makes its kernels.
  Executable(const Graph& graph, Workspace& workspace);

  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }

  /// All executables share the arena: set every input, run, and read the outputs before using another.
  void setInput(size_t position, Bytes elements);
  void run();
  void readOutput(size_t position, Tensor& into) const;

  /// Sets the inputs by name, runs, and returns all outputs. Unlike the above, this allocates.
  NamedTensors operator()(const NamedTensors& inputs);

  const Graph& graph() const { return program_.graph; }
  int64_t arenaBytes() const { return arenaBytes_; }

  /// From now on, `run` measures each kernel.
  void startTiming() { timed_ = true; }
  int64_t timedRuns() const { return timedRuns_; }
  /// Each kernel's node, in the order in which they run, with the seconds that it has taken in all.
  std::vector<std::pair<const Node*, double>> timings() const;

 private:
  struct Step {
    const Node* node;
    std::unique_ptr<Kernel> kernel;
    size_t firstArgument;
    double seconds = 0;
  };
  /// An update that could not be written in place.
  struct LateUpdate {
    std::byte* state;
    Address value;
    int64_t bytes;
  };

  Address addressOf(Value value, const MemoryPlan& plan) const;
  std::byte* resolve(Address address) const {
    return (address.base != nullptr ? address.base : workspace_.arena()) + address.offset;
  }
  void bindLeavesAndRoots(const MemoryPlan& plan);
  void addStep(const Node& node, const MemoryPlan& plan);

  Workspace& workspace_;
  LaidOutGraph program_;
  DeviceMemory constants_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  std::vector<Step> steps_;
  std::vector<Address> addresses_;
  std::vector<std::byte*> arguments_;
  const std::byte* boundArena_ = nullptr;
  std::vector<LateUpdate> lateUpdates_;
  int64_t scratchOffset_ = 0;
  int64_t arenaBytes_ = 0;
  bool timed_ = false;
  int64_t timedRuns_ = 0;
};

}  // namespace onnxfit
