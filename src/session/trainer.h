#pragma once

#include <array>

#include "session/task.h"
#include "train/schedule.h"
#include "train/step.h"

namespace onnxfit {

/// Takes the steps of one run. Which examples a step sees, its rate and its random numbers depend on its number alone.
class Trainer {
 public:
  Trainer(Session& session, const Task& task, Dataset& data, const Optimizer& optimizer, const TrainOptions& options);

  int64_t totalSteps() const { return totalSteps_; }
  bool endsEpoch(int64_t step) const { return step % stepsPerEpoch_ == 0; }
  /// Whether a step of a full batch is split into micro-batches.
  bool accumulates() const { return cuts(std::min(options_.batch_size, data_.size())).size() > 2; }

  /// Steps count from 1. Rejects a loss that is not finite.
  StepReport step(int64_t step);

 private:
  /// Where each micro-batch of a batch starts, and where the last ends.
  Ints cuts(int64_t examples) const;
  std::span<const int64_t> examplesOf(int64_t step);

  Session& session_;
  const Task& task_;
  Dataset& data_;
  const Optimizer& optimizer_;
  const TrainOptions& options_;
  int64_t stepsPerEpoch_;
  int64_t totalSteps_;
  RateSchedule schedule_;
  std::array<Recipe, 3> recipes_;  // By StepPhase.
  Ints order_;
  int64_t orderedEpoch_ = -1;
};

}  // namespace onnxfit
