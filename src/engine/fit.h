#pragma once

#include "engine/run.h"

namespace onnxfit {

/// Rejects an output, a log, a trace or a report that cannot be written, or would overwrite another of the run's files.
void checkRunFiles(const Run& run);

/// Plans a run, and takes its steps until it is done, is asked to stop, fails, or cannot write a log, a report or a
/// checkpoint. Once a step has been taken, a failure is returned instead of thrown, so that the weights can be kept.
/// Every process calls this, and all end after the same step.
RunEnd fit(Run& run);

}  // namespace onnxfit
