#include "train/schedule.h"

#include <cmath>
#include <numbers>

#include "base/error.h"
#include "model/glob_setting.h"

namespace onnxfit {
namespace {

using Curve = double (*)(double);

Curve curveNamed(const std::string& name) {
  if (name == "constant") return [](double /*progress*/) { return 1.0; };
  if (name == "linear") return [](double progress) { return 1 - progress; };
  if (name == "cosine") return [](double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; };
  fail("there is no curve for the schedule {}", name);
}

GlobSetting<double> parseRate(const std::string& request) {
  const auto setting = GlobSetting<double>::parse(request);
  if (setting && setting->number >= 0 && std::isfinite(setting->number)) return *setting;
  reject("--lr-for must be GLOB:RATE with a rate of 0 or more, such as 'head.*:1e-3', not \"{}\"", request);
}

}  // namespace

RateSchedule::RateSchedule(const OptimizerOptions& options, int64_t totalSteps)
    : curve_(curveNamed(options.schedule)), peak_(options.lr), warmup_(options.warmup), totalSteps_(totalSteps) {}

double RateSchedule::rate(int64_t step) const {
  if (step <= warmup_) return peak_ * static_cast<double>(step) / static_cast<double>(warmup_);
  return peak_ * curve_(static_cast<double>(step - 1 - warmup_) / static_cast<double>(totalSteps_ - warmup_));
}

std::map<std::string, double> findRateFactors(const StoredTensors& tensors, const OptimizerOptions& options) {
  std::map<std::string, double> factors;
  for (const std::string& request : options.lr_for) {
    if (options.lr == 0) reject("--lr-for needs an --lr above 0. To keep the other weights as they are, use --train.");
    const auto [glob, rate] = parseRate(request);
    requireMatch(tensors, "--lr-for", glob);
    for (const StoredTensor& tensor : tensors) {
      if (tensor.matches(glob)) factors[tensor.name] = rate / options.lr;
    }
  }
  return factors;
}

}  // namespace onnxfit
