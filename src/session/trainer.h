#pragma once

#include <limits>

#include "data/order.h"
#include "session/standings.h"
#include "session/trace.h"
#include "train/schedule.h"

namespace onnxfit {

/// Where a run stands, and all that its next examples and random numbers depend on.
struct RunState {
  RunPosition position;
  uint64_t seed;
  bool shuffles;
  Standings standings;
  RunPosition origin;  ///< Where `--steps`, `--epochs` and the schedule count from.

  RunPosition sinceOrigin() const {
    return {position.step - origin.step, position.epoch - origin.epoch, position.example};
  }
};

inline constexpr int64_t kUnknownSteps = std::numeric_limits<int64_t>::max();

/// The steps after which a run that stands here, counting from its origin, is done.
int64_t countSteps(const TrainingSetup& setup, const RunPosition& start);

/// The examples of one step, if they do not come from the run's own data.
struct FedBatch {
  Dataset data;
  double rate;
  bool endsEpoch = false;
  int64_t totalSteps = kUnknownSteps;  ///< As far as is known by now.
};

struct Feed {
  std::function<FedBatch(const RunPosition&)> next;
  int64_t totalSteps = kUnknownSteps;
};

/// The padding that a run may cut off its batches.
struct RunPadding {
  Padding ofData;
  Padding ofHeldOut;

  /// Tries the model in a session of its own. Call it before the run's is made, so that both never take memory at once.
  static RunPadding find(const TrainingSetup& setup, Communicator& communicator, int threads);
};

/// Takes one replica's steps.
class Trainer {
 public:
  Trainer(Session& session, const TrainingSetup& setup, const RunState& start, RunPadding padding);

  /// These take the place of the setup's data, whose padding must then be empty, and of its held-out data.
  void takeBatchesFrom(Feed feed);
  void evaluateWith(std::function<Evaluation()> evaluate) { evaluate_ = std::move(evaluate); }
  bool isFed() const { return nextBatch_ != nullptr; }

  const RunState& state() const { return state_; }
  int64_t totalSteps() const { return totalSteps_; }
  bool isDone() const { return state_.position.step >= totalSteps_ || state_.standings.callsForStop(setup_.options()); }

  /// Evaluates when that is due and at the end, if there is data for that. Rejects a step that meets an infinity or
  /// NaN, unless it is to be skipped, and then stands where it stood.
  StepReport step();
  /// The steps that were timed for a profile.
  int64_t timedSteps() const { return timedSteps_; }

 private:
  std::span<const int64_t> takeExamples();
  std::span<const int64_t> takeExamples(FedBatch batch, StepReport& report);
  void prefetch(std::span<const int64_t> examples) const;
  /// The last weight whose update any rank has held back in this step.
  std::optional<std::string> findHeldBackWeight() const;
  /// Makes the next step's first batch, and has it copied to a device that is still busy with this step.
  void sendNextBatchAhead();
  std::optional<Evaluation> evaluateIfDue();
  void traceStep(Trace::Clock::time_point start);

  Session& session_;
  const TrainingSetup& setup_;
  Batcher batcher_;
  Dataset data_;
  RunPadding padding_;
  RunState state_;
  int64_t firstStep_;
  int64_t totalSteps_;
  int64_t timedSteps_ = 0;
  RateSchedule schedule_;
  std::vector<std::string> faultRecords_;
  std::vector<std::string> statistics_;
  decltype(Feed::next) nextBatch_;
  std::function<Evaluation()> evaluate_;
  std::optional<ExampleOrder> order_;  // Of the current epoch.
  Ints examples_;                      // Of the current step.
  std::optional<Batch> ahead_;
  std::optional<Trace> trace_;  // Until it is written.
};

}  // namespace onnxfit
