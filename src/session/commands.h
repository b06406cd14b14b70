// The parts of `train` and `run` that a Model in memory shares with them.
#pragma once

#include "session/checkpoints.h"
#include "session/profile.h"

namespace onnxfit {

/// Rejects an adapter, a log, a trace or a report that cannot be written, or would overwrite another of the run's
/// files.
void checkRunFiles(const TrainingSetup& setup);

/// How a run's steps came to an end. The weights are sound in any case.
struct RunEnd {
  TrainResult result;
  int64_t step = 0;
  bool isComplete = false;
  std::string checkpoint;  ///< The one that has this step, if any.
  std::string failure;     ///< Of a log, a report or a checkpoint. Rank 0 is sure to know of it.
};

/// Takes a run's steps, with their log, checkpoints and reports, until it is done, is asked to stop, or cannot write
/// one of those. Every replica calls this, and all end after the same step.
RunEnd takeSteps(Trainer& trainer, Session& session, const TrainingSetup& setup, const RunCheckpoints& checkpoints,
                 const cpu::Limits& limits, const Observer& observer);

/// Copies the trained weights, the statistics and the weights `alsoChanged` into rank 0's `model`, in the file's own
/// dtypes. With `spillBeside`, they wait on the disk beside that path.
void collectWeights(Session& session, onnx::Model& model, const std::set<std::string>& alsoChanged,
                    const std::string& spillBeside = "");

/// What a run has made of its model, apart from the weights' values.
struct Tuning {
  const StoredTensors& tensors;
  const std::optional<Adaptation>& adaptation;
  onnx::Metadata metadata;
};
/// Writes `--out` and `--adapter-out`.
void writeTuned(onnx::Model tuned, const Tuning& tuning, const TrainOptions& options, const Observer& observer);

/// Distinct tensors of the model, in inference mode. If they have a row for each example, they are computed in batches.
NamedTensors computeTensors(Session& session, const ArrayFile& file, const onnx::Names& tensors, int64_t batchSize,
                            const Observer& observer);

/// A recipe's name that differs for each list of tensors.
std::string recipeName(std::string kind, const onnx::Names& tensors);

}  // namespace onnxfit
