#include "engine/timing.h"

#include "base/error.h"
#include "engine/profile.h"

namespace onnxfit {

Timing::Timing(Run& run) : run_(run), firstStep_(run.position.step + 1) {
  for (Executable* executable : run.engine.firstRank().executables()) executable->forgetTimings();
  if (!run.options.trace.empty() && rank() == 0) trace_.emplace();
}

void Timing::beforeStep(StepRequest& request) {
  const int64_t step = request.before.step + 1;
  start_.reset();
  // The first step also pays for touching all its memory, which would blur a profile.
  if (!(run_.options.profile || trace_) || (step == firstStep_ && step < run_.lastStep)) return;
  ++timedSteps_;
  start_ = Trace::Clock::now();
  request.onTimedRun = [this](const Executable& executable) {
    if (trace_) trace_->addRun(executable);
  };
}

void Timing::afterStep(StepReport& report) {
  // Later steps would look the same, and make the file too large to open.
  constexpr int64_t kMostSteps = 10;
  if (!trace_ || !start_) return;
  trace_->addStep(report.step, *start_);
  if (trace_->steps() == kMostSteps) writeTrace();
}

void Timing::atEnd() {
  if (run_.position.step >= firstStep_) writeTrace();
  if (!run_.options.profile || timedSteps_ == 0 || !run_.end.isComplete) return;
  const Rank& first = run_.engine.firstRank();
  const cpu::Limits limits = cpu::measureLimits(run_.engine.threadsPerRank());
  const auto [graphs, seconds] = first.compilations();
  run_.end.result.profile =
      fmt::format("Compiling took {:.2f} s, for {} graph{}.\n", seconds, graphs, graphs == 1 ? "" : "s") +
      profileTables(first.executables(), timedSteps_, first.backend(), limits);
}

void Timing::writeTrace() {
  if (trace_) run_.tryToWrite([&] { trace_->write(run_.options.trace); });
  trace_.reset();
}

}  // namespace onnxfit
