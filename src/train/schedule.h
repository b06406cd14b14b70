#pragma once

#include "model/weights.h"

namespace onnxfit {

/// The learning rate of each step. It rises evenly to the full rate during the warm-up, and then follows the schedule
/// towards zero, which it would reach one step after the last.
class RateSchedule {
 public:
  RateSchedule(const OptimizerOptions& options, int64_t totalSteps);

  /// Steps count from 1.
  double rate(int64_t step) const;

 private:
  double (*curve_)(double progress);
  double peak_;
  int64_t warmup_;
  int64_t totalSteps_;
};

/// For each tensor that `--lr-for GLOB:RATE` matches, its rate over that of `--lr`. The last match counts.
std::map<std::string, double> findRateFactors(const StoredTensors& tensors, const OptimizerOptions& options);

}  // namespace onnxfit
