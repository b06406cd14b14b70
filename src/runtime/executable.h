#pragma once

#include <chrono>

#include "comm/communicator.h"
#include "runtime/program.h"
#include "runtime/workspace.h"

namespace onnxfit {

/// A graph compiled to a flat list of kernel calls on fixed addresses.
class Executable {
 public:
  using Clock = std::chrono::steady_clock;

  /// `offset` bytes into `base`, or into an arena if that is null.
  struct Address {
    std::byte* base;
    int64_t offset;
    bool isOffloaded = false;
  };
  /// An Input or an output. Callers find theirs by name once, and by position from then on.
  struct Port {
    std::string name;
    TensorType type;
    Address address;
  };

  /// A graph with collectives needs a communicator. Before each run, the ranks check that they have the same
  /// collectives. The ranks of a split model have different ones, so they compare the given `fingerprint` instead.
  Executable(const Graph& graph, Workspace& workspace, Communicator* communicator = nullptr,
             std::optional<uint64_t> fingerprint = {});

  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }

  /// All executables share the arena: set every input, run, and read the outputs before using another.
  void setInput(size_t position, Bytes elements);
  /// `meanwhile` is called once the device has all its work, which it may still be doing.
  void run(const std::function<void()>& meanwhile = {});
  void readOutput(size_t position, Tensor& into) const;

  /// Sets the inputs by name, runs, and returns all outputs. Unlike `setInput` and `run`, this allocates, and it copies
  /// only the inputs that it must.
  NamedTensors operator()(const NamedTensors& inputs, const std::function<void()>& meanwhile = {});

  const Graph& graph() const { return program_.graph(); }
  int64_t arenaBytes() const { return program_.memory.arenaBytes + program_.scratchBytes; }

  /// Whether `run` measures each kernel.
  void setTiming(bool isOn) { timed_ = isOn; }
  void forgetTimings();
  int64_t timedRuns() const { return timedRuns_; }
  /// Each step's node, in the order in which they run, with the seconds that it has taken in all.
  std::vector<std::pair<const Node*, double>> timings() const;

  struct Span {
    const Program::Step& step;
    Clock::time_point start;
    Clock::time_point end;
  };
  /// When each step of the last timed run began and ended.
  std::vector<Span> lastRun() const;

 private:
  /// Memory in a file.
  struct Pages {
    Address start;
    int64_t bytes;
  };

  /// What one of the program's steps runs on.
  struct Call {
    size_t firstArgument;  ///< Its operands, its results, and then its scratch or staging memory.
    size_t lastArgument;
    Exchange* exchange;
    std::shared_ptr<Workspace::Prepared> prepared;
    std::vector<Pages> fetchedBefore;
    std::vector<Pages> droppedAfter;
    double seconds = 0;
    Clock::time_point start;  ///< In the last timed run, as is the end.
    Clock::time_point end;
  };
  /// The arguments that read an Input. There are none if anything writes to its memory.
  struct Loan {
    std::vector<size_t> arguments;
    const std::byte* elements = nullptr;  ///< The caller's, or null for those in the arena.
  };
  /// An update that could not be written in place.
  struct LateUpdate {
    std::byte* state;
    Address value;
    int64_t bytes;
  };

  Address addressOf(Value value) const;
  std::byte* resolve(Address address) const {
    if (address.base != nullptr) return address.base + address.offset;
    return (address.isOffloaded ? workspace_.offloadedArena() : workspace_.arena()) + address.offset;
  }
  void bindLeavesAndRoots();
  void addCall(const Program::Step& step);
  void planLoans();
  void planPaging();
  void bindArguments();
  void runStep(const Program::Step& step, const Call& call);
  void runSteps();

  Workspace& workspace_;
  Communicator* communicator_;
  Program program_;
  DeviceMemory constants_;
  std::vector<Port> inputs_;
  std::vector<Loan> loans_;  // By input.
  std::vector<Port> outputs_;
  std::vector<Call> calls_;
  std::map<const Node*, std::unique_ptr<Exchange>> exchanges_;
  uint64_t fingerprint_ = 0;
  std::vector<Address> addresses_;
  std::vector<std::byte*> arguments_;
  std::pair<const std::byte*, const std::byte*> boundArenas_;
  std::vector<LateUpdate> lateUpdates_;
  bool hasRun_ = false;
  Replay replay_;
  bool timed_ = false;
  int64_t timedRuns_ = 0;
};

}  // namespace onnxfit
