#pragma once

#include "engine/run.h"
#include "engine/trace.h"

namespace onnxfit {

/// Times the kernels of a run's steps, for `--profile` and `--trace`.
class Timing : public Callback {
 public:
  explicit Timing(Run& run);

  void beforeStep(StepRequest& request) override;
  void afterStep(StepReport& report) override;
  void atEnd() override;

 private:
  void writeTrace();

  Run& run_;
  int64_t firstStep_;
  int64_t timedSteps_ = 0;
  std::optional<Trace> trace_;                     // Until it is written.
  std::optional<Trace::Clock::time_point> start_;  // Of a step that is timed.
};

}  // namespace onnxfit
