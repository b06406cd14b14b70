// The search for a plan that fits memory. Every process calls these, and all choose alike.
#pragma once

#include "compile/step_plan.h"

namespace onnxfit {

/// The fastest variant of a plan that fits `--memory-limit`. Rejects a run that has none.
StepPlan fitInMemory(const StepPlan& plan, const Dataset& data, const Observer& observer);

/// Rejects a run of so many steps if its machines lack the memory, and names options with which they would not.
void requireMemoryForRun(const StepPlan& plan, const Dataset& data, int64_t steps);

}  // namespace onnxfit
