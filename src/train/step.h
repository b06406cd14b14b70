#pragma once

#include "train/optimizer.h"

namespace onnxfit {

/// The outputs of a graph that computes a loss, the sum first. The first four add up over batches.
inline constexpr const char* kLossSumOutput = "loss_sum";
inline constexpr const char* kCountOutput = "count";
inline constexpr const char* kCorrectOutput = "correct";
inline constexpr const char* kPredictionsOutput = "predictions";
inline constexpr const char* kGradientNormOutput = "gradient_norm";
inline constexpr const char* kSkippedOutput = "skipped";

/// A step is one Whole batch, or micro-batches that Accumulate and one that Finishes.
enum class StepPhase { Whole, Accumulate, Finish };

struct TrainedWeight {
  std::string name;
  TensorType type;  ///< Whole and logical. Its State may be a part of that, in any layout.
  bool decays;
  Ints fixedRows;  ///< Of a matrix: the rows that never change.
  bool shardsUpdate = false;
  bool shardsAccumulator = false;
  /// Of a table: the length of the list of rows in which micro-batches add up its gradient. At 0, that is dense.
  int64_t accumulatedRows = 0;
  double rateFactor = 1;  ///< Its learning rate, over that of `--lr`.
  std::optional<Grouping> splitOver;
  int64_t stage = 0;
};

/// What the graph's loss is the loss of.
enum class LossScope {
  OneDevice,
  AllReplicas,  ///< The partitioner will divide the graph.
  OneReplica,   ///< Each replica runs this graph on examples of its own.
};

/// Appends the backward pass and the optimizer to a graph that computes a loss. Micro-batches add up their loss sums,
/// counts and gradients in States, and the last divides by the total count, so the step equals that of the whole batch.
/// Only that one has outputs. It stores no infinity or NaN, and changes nothing at all if the loss has one.
void appendTrainingStep(Graph& graph, StepPhase phase, const std::vector<TrainedWeight>& weights,
                        const Optimizer& optimizer, LossScope scope = LossScope::OneDevice);

/// For each stage, a float32 scalar State in which a step leaves the number, from 1, of the last of `weights` whose
/// update it held back, or else 0. Each rank has its own, so that this costs no collective.
std::vector<std::string> faultRecordsOf(const std::vector<TrainedWeight>& weights);
bool isFaultRecord(const std::string& state);

/// Sets `accumulatedRows`, for steps of so many micro-batches, of which none has more lookups than this graph of a
/// loss.
void planAccumulatedRows(Graph& graph, int64_t microBatches, std::vector<TrainedWeight>& weights);

/// Makes the outputs of each replica's own graph add up over the replicas.
void sumOutputsOverReplicas(Graph& graph);

/// The States in which micro-batches add up one weight's gradient, or their outputs.
bool isGradientAccumulator(const std::string& state);
bool isOutputAccumulator(const std::string& state);
/// The gradient accumulators that say which rows of a table the sums belong to.
bool isRowIndexAccumulator(const std::string& state);

}  // namespace onnxfit
