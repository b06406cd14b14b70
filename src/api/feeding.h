// Training on batches that the caller provides.
#pragma once

#include "api/data_stream.h"
#include "api/loaded_model.h"

namespace onnxfit {

/// The feed of a run that starts at `start`, and takes its options' steps or epochs. The arguments must outlive it.
Feed feedOf(DataStream& batches, LoadedModel& model, const RunState& start);

/// The rate of a step that the caller takes, the first being 1.
double rateOfSingleStep(const TrainOptions& options, int64_t step);

}  // namespace onnxfit
