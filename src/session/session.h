#pragma once

#include <list>

#include "runtime/executable.h"
#include "session/compiler.h"

namespace onnxfit {

/// One rank's part of a model on a device: its weights, and an executable for each recipe and batch shape, all sharing
/// those weights. Every rank must make the same calls in the same order.
class Session {
 public:
  Session(Compiler compiler, Communicator& communicator);

  const Compiler& compiler() const { return compiler_; }
  Communicator& communicator() const { return communicator_; }

  /// Compiles on first use.
  Executable& executable(const Recipe& recipe, const Batch& batch);
  /// Compiles, runs and forgets.
  NamedTensors runOnce(const Recipe& recipe, const Batch& batch, const NamedTensors& inputs);
  std::vector<const Executable*> executables() const;
  /// Drops the executables, their arena and the optimizer's States, to make room for writing the model.
  void keepOnlyWeights();

  // These speak of a State's logical type and order, whatever its layout. One that was never written is zeros.

  /// The whole of it, gathered if need be. With a `receiver`, the other ranks may get nothing.
  Tensor read(const std::string& name, const TensorType& type, std::optional<int64_t> receiver = {});
  /// A stretch that this rank answers for. All ranks' stretches together cover the flattened State once.
  Chunk ownChunk(const std::string& name, const TensorType& type) const;
  Tensor readOwnChunk(const std::string& name, const TensorType& type);
  /// Asks `source` for as little as this rank needs.
  void write(const std::string& name, const TensorType& type, const std::function<Tensor(Chunk)>& source);

  /// Copies of those of these States that this rank has, as it holds them, and the way to put them back.
  NamedTensors snapshot(const std::vector<std::string>& names) const;
  void rollBack(const NamedTensors& snapshot);

 private:
  struct Compiled {
    std::string recipe;
    int64_t examples;
    std::map<std::string, TensorType> types;
    NamedTensors values;  ///< Of the inputs that had to be known in order to compile.
    std::unique_ptr<Executable> executable;
  };

  std::unique_ptr<Executable> compile(const Recipe& recipe, const Batch& batch, NamedTensors* knownInputs);
  Holding ownHolding(const std::string& name, const TensorType& type) const;
  /// The one rank that answers for all of a State whose holders do not have stretches of it.
  std::optional<int64_t> collectorOf(const std::string& name, const TensorType& type) const;
  Tensor readHeld(const std::string& name, const Holding& held);

  Compiler compiler_;
  Communicator& communicator_;
  Workspace workspace_;
  std::list<Compiled> compiled_;  // Most recently used first.
  int64_t largestArena_ = 0;
};

/// A stretch of a flattened tensor, sharing its memory.
Tensor chunkOf(const Tensor& tensor, Chunk chunk);

}  // namespace onnxfit
