#pragma once

#include <list>

#include "compile/compiler.h"
#include "runtime/executable.h"

namespace onnxfit {

/// One rank's part of a model on a device: its States, and an executable for each graph and batch shape, all sharing
/// those States. Every rank must make the same calls in the same order.
class Rank {
 public:
  Rank(Communicator& communicator, const TrainOptions& options, int threads, Observer observer);

  /// All that follows needs a plan. Executables and States that it does not suit must have been dropped.
  void follow(std::shared_ptr<const StepPlan> plan);
  /// Those of this kind, or else all.
  void dropExecutables(std::optional<GraphSpec::Kind> kind = {});
  void dropStates(const std::function<bool(const std::string& name)>& test) { workspace_.releaseStates(test); }

  const StepPlan& plan() const { return *plan_; }
  Communicator& communicator() const { return communicator_; }
  Backend& backend() const { return *backend_; }
  Batcher& batcher() { return batcher_; }

  /// The graph before any rows are left out.
  const Graph& forwardGraph(const GraphSpec& spec, const Batch& batch) {
    return compiler_.forwardGraph(*plan_, spec, batch)->graph();
  }
  /// Compiles on first use. The batch gains the lists of the rows that count.
  Executable& executable(const GraphSpec& spec, Batch& batch);
  /// One that is not kept, whose graph is completed by `instead`.
  std::unique_ptr<Executable> compileOnce(const GraphSpec& spec, Batch& batch,
                                          const std::function<void(Graph&)>& instead);
  std::vector<Executable*> executables() const;
  /// How many there have been, and the time that making them has taken.
  std::pair<int64_t, double> compilations() const { return compilations_; }
  /// A fault that only the run finds is blamed on the data at `path`.
  NamedTensors run(const GraphSpec& spec, Batch batch, const std::string& path,
                   const RandomStream& random = RandomStream(0));

  // These speak of a State's logical type and order, whatever its layout. One that was never written is zeros.

  /// The whole of it, gathered if need be. With a `receiver`, the other ranks may get nothing.
  Tensor read(const std::string& name, std::optional<int64_t> receiver = {});
  /// A stretch that this rank answers for. All ranks' stretches together cover the flattened State once.
  Chunk ownChunk(const std::string& name) const;
  Tensor readOwnChunk(const std::string& name);
  /// Asks `source` for as little as this rank needs.
  void write(const std::string& name, const std::function<Tensor(Chunk)>& source);
  void write(const std::string& name, const Tensor& whole);
  /// Gives a weight the value that it has in the module.
  void load(const StoredTensor& tensor);

  /// Copies of those of these States that this rank has, as it holds them, and the way to put them back.
  NamedTensors snapshot(const std::vector<std::string>& names) const;
  void rollBack(const NamedTensors& snapshot);

  /// The first batch of the next step, if it is on its way to the device already.
  std::optional<std::pair<Selection, Batch>> ahead;

 private:
  struct Entry {
    GraphSpec spec;
    Variant variant;
    std::unique_ptr<Executable> executable;
  };

  std::unique_ptr<Executable> link(const Graph& graph, const GraphSpec& spec, const Batch& batch);
  ShardSpec ownSpec(const std::string& name) const { return plan_->states.specOf(name, communicator_.rank()); }
  /// The one rank that answers for all of a State whose holders do not have stretches of it.
  std::optional<int64_t> collectorOf(const std::string& name) const;
  /// Works a table's touched rows out from its moments.
  void findTouchedRows(const std::string& name, const TensorType& type);
  void forgetState(const std::string& name);
  Tensor readHeld(const std::string& name, const ShardSpec& held);

  Communicator& communicator_;
  Observer observer_;
  size_t slowPathsTold_ = 0;
  std::unique_ptr<Backend> backend_;
  Workspace workspace_;
  Compiler compiler_;
  std::shared_ptr<const StepPlan> plan_;
  Batcher batcher_{{}};
  std::list<Entry> entries_;  // Most recently used first.
  int64_t largestArena_ = 0;
  std::pair<int64_t, double> compilations_;
};

}  // namespace onnxfit
