#pragma once

#include "train/metrics.h"
#include "train/optimizer.h"

namespace onnxfit {

/// A step is one Whole batch, or micro-batches that Accumulate and one that Finishes.
enum class StepPhase { Whole, Accumulate, Finish };

struct TrainedWeight {
  std::string name;
  TensorType type;  ///< Whole and logical. Its State may be a part of that, in any layout.
  bool decays;
  Tensor isFixed;           ///< Empty, or a mask that broadcasts to the weight, of the places that never change.
  bool keepsZeros = false;  ///< Nor do the elements that are zero.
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

enum class StateKind {
  TrainedWeight,
  FrozenWeight,
  Statistic,
  Carried,  ///< What a recurrent model keeps of a sequence from one batch to the next.
  Moment,
  BestWeight,    ///< The copy that `--keep-best` holds.
  Gradient,      ///< In which micro-batches add up a weight's gradient.
  GradientRows,  ///< Says which rows of a table those sums belong to.
  /// For each row of a large table, a number that is 0 only if its moments are zeros and no step has looked it up.
  TouchedRows,
  Total,  ///< In which micro-batches add up an output, or how often a row was looked up.
  /// One float32 for each stage: the number, from 1, of the last weight whose update the step held back, or else 0.
  /// Each rank has its own, so that it costs no collective.
  FaultRecord,
};

/// The States that `appendTrainingStep` may add for a weight, by name. For an empty name, those of no weight.
std::map<std::string, StateKind> statesOfStep(const std::string& weight, const Optimizer& optimizer);

/// Sets `accumulatedRows`, for steps of so many micro-batches, of which none has more lookups than this graph of a
/// loss.
void planAccumulatedRows(Graph& graph, int64_t microBatches, std::vector<TrainedWeight>& weights);

/// Makes the outputs of each replica's own graph add up over the replicas.
void sumOutputsOverReplicas(Graph& graph);

}  // namespace onnxfit
