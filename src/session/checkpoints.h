#pragma once

#include "checkpoint/lock.h"
#include "session/trainer.h"

namespace onnxfit {

/// A run's dealings with its `--checkpoint` folder: what it starts from, and what it saves.
class RunCheckpoints {
 public:
  /// Claims the folder. With `--resume`, opens the newest sound checkpoint, and rejects one of another model or
  /// optimizer.
  RunCheckpoints(const TrainingSetup& setup, const Observer& observer);

  const RunState& start() const { return start_; }
  /// Unless it is resumed, the run follows others that have come this far, and counts its own steps from there.
  void continueAfter(const RunPosition& earlier) {
    if (!resumed_) start_.position = start_.origin = earlier;
  }
  /// Checks that all replicas see one folder, and gives this one its share of what was saved, if anything.
  void restore(Session& session) const;
  /// The checkpoint that the run starts from, or nothing.
  std::string resumedPath() const { return resumed_ ? resumed_->path() : ""; }

  bool hasFolder() const { return !setup_.options().checkpoint.empty(); }
  /// Whether `--checkpoint-every` or the run's end calls for a save after this step.
  bool isDue(const Trainer& trainer) const;
  /// Adds a checkpoint, removes those beyond `--keep`, and returns its path. Every replica calls this.
  std::string save(Session& session, const Trainer& trainer) const;

 private:
  void claimFolder(const Observer& observer);
  void prune() const;
  void requireSameRun(const Checkpoint& saved) const;
  void continueFrom(const Checkpoint& saved, const Observer& observer);
  void resumeStandings(const Checkpoint& saved, const Observer& observer);

  const TrainingSetup& setup_;
  RunState start_;
  CheckpointContents contents_;  // But for what changes from step to step.
  std::optional<Checkpoint> resumed_;
  std::optional<FolderLock> lock_;  // Rank 0's.
};

}  // namespace onnxfit
