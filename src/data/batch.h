#pragma once

#include <functional>

#include "base/random.h"
#include "data/ragged.h"
#include "parallel/placement.h"

namespace onnxfit {

/// A label that the cross-entropy losses skip.
inline constexpr int64_t kIgnoredLabel = -100;

/// An Input with a bool for each example: false for those that only fill a batch up. Absent if there are none.
inline constexpr const char* kIsRealInput = "onnxfit::is_real";

/// An Input, in the batches of one long sequence: a bool that says whether the batch follows on from the one before.
inline constexpr const char* kContinuesInput = "onnxfit::continues";

/// Of the arrays that do not have their examples along the first axis: the axis that has them. An array without one
/// belongs to every example.
using ExampleAxes = std::map<std::string, std::optional<int64_t>>;

/// What one replica is fed for one run of a graph.
struct Batch {
  NamedTensors arrays;
  int64_t examples = 1;      ///< The number that the graph is made for.
  int64_t firstExample = 0;  ///< Where they start in the whole step, which keys their random numbers.
  /// If the replicas divide the graph: how, and the arrays of which this replica has only its part.
  Split split;
  std::set<std::string> partial;
  std::function<Tensor(const std::string&)> fetchWhole;
  /// For a pipeline, which takes all micro-batches in one run. `arrays` then has theirs, named by `inMicroBatch`.
  std::vector<Batch> microBatches;
  ExampleAxes movedAxes;  ///< `arrays` has these axes in front.
  /// How many batches of its shape an epoch has. 0 for one that a user's code has made, as those may all differ.
  int64_t alike = 0;

  /// An array's type as the graph sees it, before the replicas divide it.
  TensorType typeOf(const std::string& name) const;
  /// An array as an Input of a graph. Null if there is no such array.
  Value inputOf(Graph& graph, const std::string& name) const;
  bool hasTypesOf(const Batch& other) const;
  Placement placementOf(const std::string& input) const;
  /// All replicas' rows of an array, in memory of their own.
  Tensor whole(const std::string& name) const;
  /// The arrays, and the key of the random numbers.
  NamedTensors inputs(const RandomStream& step) const;
};

}  // namespace onnxfit
