#pragma once

#include <functional>

#include "base/random.h"
#include "data/dataset.h"
#include "parallel/placement.h"

namespace onnxfit {

/// An Input with a bool for each example: false for those that only fill a batch up. Absent if there are none.
inline constexpr const char* kIsRealInput = "onnxfit::is_real";

/// What one replica is fed for one run of a graph.
struct Batch {
  NamedTensors arrays;
  int64_t examples = 1;      ///< That the graph is made for.
  int64_t firstExample = 0;  ///< Where those start among all replicas' examples.

  /// If the graph is to be divided among the replicas: how, and the arrays of which this one has only its part.
  Split split;
  std::set<std::string> partial;
  std::function<Tensor(const std::string&)> fetchWhole;

  /// For a pipeline, which takes them all in one run. `arrays` then has theirs, named `inMicroBatch`.
  std::vector<Batch> microBatches;

  static Batch joining(std::vector<Batch> microBatches);

  /// As the graph sees it.
  TensorType typeOf(const std::string& name) const;
  bool hasTypesOf(const Batch& other) const;
  Placement placementOf(const std::string& input) const;
  /// In memory of its own.
  Tensor whole(const std::string& name) const;
  /// The arrays, and the key of the random numbers if the replicas' examples start at this one of their step.
  NamedTensors inputs(const RandomStream& step, int64_t first) const;
};

/// Shares out the examples of a batch.
struct Batcher {
  int64_t replica = 0;
  int64_t replicas = 1;
  std::optional<int64_t> fixedSize;  ///< The number of examples that the model insists on.
  /// Each replica runs the model on its own, on equally many examples. Otherwise they divide one graph among them.
  bool isPerReplica = false;
  /// For a pipeline: the micro-batches that it makes of a batch, unless a fixed size decides that.
  std::optional<int64_t> pipelined;

  /// The most examples that one run can take, if there is a limit.
  std::optional<int64_t> capacity() const;
  /// Where each micro-batch of so many examples starts, and then their number.
  Ints microBatchBounds(int64_t examples, int64_t wanted) const;
  /// Valid until the next batch of the same data.
  Batch batch(Dataset& data, std::span<const int64_t> examples) const;

 private:
  std::optional<int64_t> microBatchCapacity() const;
  Batch microBatch(Dataset& data, std::span<const int64_t> examples) const;
};

}  // namespace onnxfit
