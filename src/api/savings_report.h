#pragma once

#include "compile/step_plan.h"
#include "data/loader.h"

namespace onnxfit {

/// What the first examples' step skips, and what keeps it from skipping more.
std::vector<Plan::Saving> describeSavings(const StepPlan& plan, const Loader& loader);

}  // namespace onnxfit
