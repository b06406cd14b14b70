// What a checkpoint records of a run's options, and what happens if they have changed when it resumes.
#pragma once

#include "checkpoint/checkpoint.h"
#include "engine/run.h"

namespace onnxfit {

/// All but what changes from step to step.
CheckpointContents describeRun(const Run& run, const StepPlan& plan);

/// Rejects a checkpoint of another model, optimizer or run.
void requireSameRun(const Checkpoint& saved, const CheckpointContents& now, const Run& run);

/// Tells of the other options that have changed, and gives the run the saved value of those that must keep it. Returns
/// whether earlier evaluations still count.
bool reconcileOptions(const Checkpoint& saved, CheckpointContents& now, Run& run);

std::optional<std::string> findSaved(const Checkpoint& saved, const std::string& topic, const std::string& name);

}  // namespace onnxfit
