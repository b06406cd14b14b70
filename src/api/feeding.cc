#include "api/feeding.h"

#include <algorithm>

#include "base/error.h"

namespace onnxfit {
namespace {

bool needsTotal(const OptimizerOptions& options) { return options.schedule != "constant"; }

ArrayFile inOwnMemory(ArrayFile batch) {
  for (auto& [name, array] : batch.arrays) {
    Tensor copy(array.type());
    std::ranges::copy(array.bytes(), copy.data());
    array = copy;
  }
  return batch;
}

/// The run's last step, as far as that can be told ahead.
int64_t expectedEnd(const TrainOptions& options, std::optional<int64_t> batches, const RunState& start) {
  constexpr int64_t kMostBatches = int64_t{1} << 32;
  if (options.steps) return start.origin.step + std::min(*options.steps, kUnknownSteps - start.origin.step);
  const int64_t epochs = options.epochs.value_or(1) - start.sinceOrigin().epoch;
  if (epochs <= 0) return start.position.step;
  if (batches > 0 && batches < kMostBatches) return start.position.step + epochs * *batches;
  if (needsTotal(options)) {
    reject("--schedule {} needs the number of steps, but the batches have no length. Give --steps.", options.schedule);
  }
  return kUnknownSteps;
}

}  // namespace

Feed feedOf(DataStream& batches, LoadedModel& model, const RunState& start) {
  const TrainOptions& options = model.setup().options();
  const RunPosition origin = start.origin;
  const int64_t end = expectedEnd(options, batches.count(), start);
  const RateSchedule schedule(options, end - origin.step);
  const auto next = [=, &batches, &model, &options](const RunPosition& position) {
    const int64_t step = position.step + 1;
    // Only the next batch shows whether this one ends the epoch, and that may come in the same memory.
    FedBatch batch{model.load(inOwnMemory(batches.take())), schedule.rate(std::min(step, end) - origin.step)};
    batch.endsEpoch = !(options.steps && step == end) && batches.hasEnded();
    // A count may be wrong, so it is the batches that end the last epoch.
    const bool isLast = batch.endsEpoch && position.epoch + 1 - origin.epoch >= options.epochs.value_or(1);
    batch.totalSteps = options.steps ? end : isLast ? step : std::max(end, step + 1);
    return batch;
  };
  return {next, end};
}

double rateOfSingleStep(const TrainOptions& options, int64_t step) {
  const RateSchedule schedule(options, options.steps.value_or(kUnknownSteps));
  if (needsTotal(options) && step > options.steps.value_or(0)) {
    reject("--schedule {} needs --steps, the number of steps in all, to be at least {}", options.schedule, step);
  }
  return schedule.rate(step);
}

}  // namespace onnxfit
