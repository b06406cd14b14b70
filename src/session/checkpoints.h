#pragma once

#include "session/trainer.h"

namespace onnxfit {

/// A run's dealings with its `--checkpoint` folder: what it starts from, and what it saves.
class RunCheckpoints {
 public:
  /// With `--resume`, opens the newest checkpoint, and rejects one of another model or optimizer.
  RunCheckpoints(const TrainingSetup& setup, const Observer& observer);

  const RunState& start() const { return start_; }
  /// Unless it is resumed, the run follows others that have come this far, and counts its own steps from there.
  void continueAfter(const RunPosition& earlier) {
    if (!resumed_) start_.position = start_.origin = earlier;
  }
  /// Checks that all replicas see one folder, and gives this one its share of what was saved, if anything.
  void restore(Session& session) const;
  /// Saves if `--checkpoint-every` or the run's end calls for it. Every replica must call this after every step.
  void saveIfDue(Session& session, const Trainer& trainer) const;

 private:
  void requireSameRun(const Checkpoint& saved) const;
  void continueFrom(const Checkpoint& saved, const Observer& observer);
  void resumeStandings(const Checkpoint& saved, const Observer& observer);

  const TrainingSetup& setup_;
  RunState start_;
  CheckpointContents contents_;  // But for what changes from step to step.
  std::optional<Checkpoint> resumed_;
};

}  // namespace onnxfit
