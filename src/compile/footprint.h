// How much memory a plan needs.
#pragma once

#include "compile/compiler.h"
#include "runtime/program.h"

namespace onnxfit {

/// The programs of one full step on the first rank of a stage, which needs the most, since the larger parts come first.
struct StepPrograms {
  StepPrograms(const StepPlan& plan, const Selection& step, int64_t stage);

  int64_t rank;
  std::unique_ptr<Backend> backend;
  std::vector<std::pair<Program, int64_t>> programs;  ///< Each with the number of times that it runs.
};

Plan::Memory measureMemory(const StepPlan& plan, const StepPrograms& step);

struct ProcessNeed {
  int64_t held;  ///< Already.
  int64_t more;  ///< At its peak, with all its ranks.
};
ProcessNeed measureOwnNeed(const StepPlan& plan, const Selection& step);

/// The step that needs the most memory, as far as a mask shows: that of the longest examples.
Selection fullestStep(const StepPlan& plan, const Dataset& data);
/// The plan to measure that step by. For text without a mask it keeps all rows, since any step may have the most.
StepPlan withSureSavings(StepPlan plan, const Dataset& data);

}  // namespace onnxfit
