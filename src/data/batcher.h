// From the examples that a Loader has selected to each rank's arrays. Nothing else makes a batch.
#pragma once

#include "data/dataset.h"

namespace onnxfit {

/// The examples of one optimizer step, or of one batch that is evaluated or run.
struct Selection {
  /// Of data that must outlive it.
  static Selection of(const Dataset& data, Ints examples) {
    return {{std::shared_ptr<void>(), &data}, std::move(examples)};
  }
  int64_t size() const { return std::ssize(examples); }
  bool operator==(const Selection&) const = default;

  std::shared_ptr<const Dataset> data;
  Ints examples;
  int64_t offset = 0;  ///< The first example's place, for random numbers.
  bool shapesVary = false;
};

/// How a selection is divided among micro-batches and replicas.
struct BatchRules {
  int64_t replicas = 1;
  int64_t microBatches = 1;          ///< Unless a fixed size decides their number.
  std::optional<int64_t> fixedSize;  ///< The number of examples that the model insists on.
  /// Each replica runs the model on its own, on equally many examples. Otherwise they divide one graph among them.
  bool isPerReplica = false;
  bool isPipelined = false;   ///< One run of a graph takes all the micro-batches.
  bool carriesState = false;  ///< The examples are consecutive chunks of one sequence.
  /// If there is one, each replica takes a run of examples with about as many tokens as the others have. Shapes must
  /// not vary with that, so all have room for more than an equal share, and fill it up with examples of one token.
  MaskArray balancesBy;

  /// The most examples in a micro-batch, if there is a limit.
  std::optional<int64_t> capacity() const;
  std::vector<Chunk> microBatchesOf(int64_t examples) const;
  /// The examples that each run of a graph takes.
  std::vector<Chunk> runsOf(int64_t examples) const;
};

/// Makes one replica's batches.
class Batcher {
 public:
  explicit Batcher(const BatchRules& rules, int64_t replica = 0) : rules_(rules), replica_(replica) {}

  Batch batch(const Selection& selection, Chunk run);
  Batch microBatch(const Selection& selection, Chunk part);
  /// Starts to fetch this replica's share from the disk, if batches have had to wait for that.
  void prefetch(const Selection& selection) const;

 private:
  BatchRules rules_;
  int64_t replica_;
  Dataset::Buffers buffers_;
};

/// These examples as they are, for one replica.
inline Batch plainBatch(const Dataset& data, const Ints& examples) {
  return {.arrays = data.batch(examples), .examples = std::ssize(examples), .movedAxes = data.axes()};
}
/// Arrays that need not be examples, as they are.
inline Batch wholeBatch(NamedTensors arrays) { return {std::move(arrays)}; }
/// The first few examples: enough to learn the shapes of a model's tensors.
Batch sampleBatch(const Dataset& data, std::optional<int64_t> fixedSize);

}  // namespace onnxfit
