#pragma once

#include <chrono>

#include "onnxfit/onnxfit.h"

namespace onnxfit::cli {

/// Shows training on standard error: a bar that redraws itself on a terminal, and otherwise a line now and then.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  /// Leaves the cursor on a fresh line, so that an error does not land on the bar.
  ~Progress();

  void notice(const std::string& message);
  void step(const StepReport& report);
  /// For others who are about to write to the terminal.
  void endBar();

 private:
  using Clock = std::chrono::steady_clock;

  bool isTerminal_;
  bool barIsShowing_ = false;
  Clock::time_point lastShown_;
  int64_t reports_ = 0;
  int64_t losses_ = 0;
  // Running averages, in which recent steps count most.
  double meanLoss_ = 0;
  double seconds_ = 0;
  double examples_ = 0;
};

}  // namespace onnxfit::cli
