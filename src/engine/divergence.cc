#include "engine/divergence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/notice.h"
#include "comm/job.h"
#include "engine/evaluation.h"
#include "engine/other_weights.h"
#include "train/losses/labelled.h"

namespace onnxfit {
namespace {

constexpr size_t kRecentSteps = 5;
constexpr double kGrowthOfMostSteps = 100;
/// A loss that explodes in the last steps has no time to do so in most of the recent ones.
constexpr double kGrowthOfOneStep = 1e5;
constexpr int64_t kStepsToRecover = 1000;

OtherWeights firstWeights(const Engine& engine) {
  OtherWeights weights;
  for (const StoredTensor& tensor : engine.module().tensors) {
    if (tensor.isState() && engine.hasChanged(tensor))
      weights[tensor.name] = [&tensor](Rank&) { return tensor.asState(tensor.value); };
  }
  return weights;
}

double meanSquare(const Tensor& values) {
  double sum = 0;
  for (const double value : values.reals()) sum += value * value;
  return sum / static_cast<double>(values.size());
}

}  // namespace

bool DivergenceCheck::exceedsLimit() const {
  // Any growth is vast beside a loss near 0, so the start counts as at least 1.
  const auto exceeds = [&](const Step& step, double growth) {
    return step.loss > std::max(growth * std::max(start_, 1.0), labelScale_);
  };
  const auto high = std::ranges::count_if(recent_, [&](const Step& step) { return exceeds(step, kGrowthOfMostSteps); });
  const Step& last = recent_.back();
  return 2 * high > std::ssize(recent_) || (std::isfinite(last.loss) && exceeds(last, kGrowthOfOneStep));
}

void DivergenceCheck::measureStart(Step& step) {
  const Selection& examples = step.examples;
  const NamedTensors arrays = examples.data->batch(examples.examples);
  if (arrays.contains(kLabelsInput) && isFloat(arrays.at(kLabelsInput).dtype()))
    labelScale_ = std::max(labelScale_, meanSquare(arrays.at(kLabelsInput)));
  try {
    together([&] { start_ = std::max(start_, std::abs(evaluate(run_.engine, examples).loss)); });
  } catch (const UserError&) {
    // There is no loss to compare with. If the step had none either, the examples are to blame.
    if (!std::isfinite(step.loss)) step.loss = 0;
  }
}

void DivergenceCheck::afterStep(StepReport& report) {
  const bool isFinite = std::isfinite(report.loss);  // Otherwise the step was skipped.
  if (isFinite && report.step == run_.origin.step + 1) start_ = std::abs(report.loss);
  recent_.push_back({isFinite ? report.loss : INFINITY, *std::move(current_)});
  if (recent_.size() > kRecentSteps) recent_.pop_front();
  const auto exceedsOnAnyRank = [&] { return largestOnAnyRank(exceedsLimit() ? 1 : 0) == 1; };
  const bool wasDiverged = std::exchange(run_.isDiverged, exceedsOnAnyRank());
  if (!run_.isDiverged || wasDiverged) return;
  // These examples may just be harder than the first ones, so see what the first weights make of them.
  withOtherWeights(run_.engine, firstWeights(run_.engine), [&] {
    for (Step& step : recent_) measureStart(step);
  });
  run_.isDiverged = exceedsOnAnyRank();
  since_ = report.step;
}

void DivergenceCheck::judge() const {
  const int64_t step = run_.position.step;
  if (!run_.isDiverged || (!run_.isDone() && step < since_ + kStepsToRecover)) return;
  const std::string finding = formatMessage(
      "has diverged: by step {}, the loss has grown from about {:.3g} to {:.3g}. Try a lower --lr, --warmup or "
      "--clip-norm.",
      step, start_, std::ranges::max(recent_, {}, &Step::loss).loss);
  if (!run_.hasBestWeights()) reject("the run {}", finding);
  if (run_.isDone()) warn(run_.engine.observer(), "Since its best weights, the run {}", finding);
}

}  // namespace onnxfit
