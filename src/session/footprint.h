// How much memory a run needs, and how to make it need less.
#pragma once

#include "runtime/program.h"
#include "session/trainer.h"

namespace onnxfit {

/// The programs of one full step, each with the number of times that it runs.
using StepPrograms = std::vector<std::pair<Program, int64_t>>;

/// What is left of the data's padding in the step that is planned for.
struct PlannedCut {
  Padding padding;
  int64_t length = 0;
};

StepPrograms compileStep(const TrainingSetup& setup, const Compiler& compiler, const PlannedCut& cut = {});
Plan::Memory measureMemory(const TrainingSetup& setup, const StepPrograms& programs, const Compiler& compiler);

/// The first rank of a stage needs the most, since the larger parts come first.
Compiler compilerOfStage(const TrainingSetup& setup, int64_t stage);

/// Applies the fastest choice that fits `--memory-limit`, or rejects the run. Under mpirun, all ranks choose alike.
void fitInMemory(TrainingSetup& setup, const Observer& observer);

/// Rejects a run that its machines have no room for, and names options with which they would. Every process calls this.
void requireRoomForRun(TrainingSetup& setup, const RunState& start);

}  // namespace onnxfit
