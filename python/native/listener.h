#pragma once

#include <nanobind/nanobind.h>

#include "progress.h"

namespace onnxfit::python {

/// The classes of onnxfit._results, made from the library's structs.
nanobind::object fromResult(const Evaluation& evaluation);
nanobind::object fromResult(const StepReport& report);

/// Hears the library while the GIL is released. It takes the GIL to call Python, and now and then to look for Ctrl-C.
/// In training, the first Ctrl-C is raised only once the run has been saved.
class Listener {
 public:
  /// The listener must outlive it.
  Observer observer();

  /// Runs `train` without the GIL, and returns its result with the report of each step. `onStep` may be None.
  nanobind::object follow(const std::function<TrainResult()>& train, nanobind::handle onStep, bool showsProgress);
  int64_t stepsHeard() const { return stepsHeard_; }

 private:
  struct Training {
    nanobind::handle onStep;
    std::optional<cli::Progress> progress;
    std::vector<StepReport> history;
    std::exception_ptr interruption;
  };

  void notice(const std::string& message);
  void warning(const std::string& message);
  void step(const StepReport& report);
  bool isInterrupted();
  void checkSignals();
  /// Keeps the exception that is being handled for later, or else throws it on.
  void postponeInterruption();

  Training* training_ = nullptr;
  int64_t stepsHeard_ = 0;
  std::chrono::steady_clock::time_point lastCheck_;
};

}  // namespace onnxfit::python
