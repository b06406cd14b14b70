// Getting a run's weights onto a disk, however the run ended.
#pragma once

#include "engine/run.h"

namespace onnxfit {

/// `--out`, or else `--adapter-out`.
std::string mainOutputOf(const TrainOptions& options);

/// Writes the outputs at the paths that these options give.
using OutputWriter = std::function<void(const TrainOptions&)>;

/// Writes a complete run's outputs, and removes its autosave. Otherwise, or if that fails, it says where the weights
/// are: in a checkpoint, or else in a new folder that it writes them to. It throws whatever failure there has been.
void deliver(const RunEnd& end, const TrainOptions& options, const OutputWriter& write, const Observer& observer);

/// For a run whose weights stay in memory: throws whatever failure there has been, naming the newest checkpoint.
void throwIfFailed(const RunEnd& end, const Observer& observer);

}  // namespace onnxfit
