// From the examples that a Loader has selected to each rank's arrays. Nothing else makes a batch.
#pragma once

#include "data/dataset.h"

namespace onnxfit {

/// The examples of one optimizer step, or of one batch that is evaluated or run.
struct Selection {
  Selection(std::shared_ptr<const Dataset> from, Ints chosen, int64_t start = 0)
      : data(std::move(from)), examples(std::move(chosen)), length(data->padding.lengthFor(examples)), offset(start) {}
  /// The first examples of some data, which must outlive them, with all their padding.
  static Selection uncut(const Dataset& from, int64_t count) {
    Selection first({std::shared_ptr<void>(), &from}, range(0, count));
    first.length = from.padding.paddedLength;
    return first;
  }
  int64_t size() const { return std::ssize(examples); }
  bool operator==(const Selection&) const = default;

  std::shared_ptr<const Dataset> data;
  Ints examples;
  /// What the padding is cut to. Random numbers are keyed by position, so all micro-batches and replicas share it.
  int64_t length;
  int64_t offset;  ///< The first example's place, for random numbers.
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
