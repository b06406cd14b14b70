#pragma once

#include "runtime/executable.h"

namespace onnxfit {

/// A timeline of steps, kernels and collectives, in the Trace Event Format that Perfetto opens.
class Trace {
 public:
  using Clock = Executable::Clock;

  /// Adds the last run, which must have been timed.
  void addRun(const Executable& executable);
  /// Puts a span around the runs since `start`.
  void addStep(int64_t step, Clock::time_point start);
  int64_t steps() const { return steps_; }

  void write(const std::string& path) const;

 private:
  double microsecondsAt(Clock::time_point time) const;

  Clock::time_point origin_ = Clock::now();
  std::string events_;
  int64_t steps_ = 0;
  int64_t collectives_ = 0;
};

}  // namespace onnxfit
