#include "train/schedule.h"

#include <cmath>
#include <numbers>

#include "base/error.h"

namespace onnxfit {
namespace {

using Curve = double (*)(double);

Curve curveNamed(const std::string& name) {
  if (name == "constant") return [](double /*progress*/) { return 1.0; };
  if (name == "linear") return [](double progress) { return 1 - progress; };
  if (name == "cosine") return [](double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; };
  reject("--schedule must be constant, linear or cosine, not \"{}\"", name);
}

}  // namespace

RateSchedule::RateSchedule(const OptimizerOptions& options, int64_t totalSteps)
    : curve_(curveNamed(options.schedule)), peak_(options.lr), warmup_(options.warmup), totalSteps_(totalSteps) {
  if (warmup_ < 0) reject("--warmup must not be negative");
}

double RateSchedule::rate(int64_t step) const {
  if (step <= warmup_) return peak_ * static_cast<double>(step) / static_cast<double>(warmup_);
  return peak_ * curve_(static_cast<double>(step - 1 - warmup_) / static_cast<double>(totalSteps_ - warmup_));
}

}  // namespace onnxfit
