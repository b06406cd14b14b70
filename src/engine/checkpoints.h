#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/lock.h"
#include "engine/run.h"

namespace onnxfit {

/// A run's dealings with its `--checkpoint` folder: what it starts from, and what it saves.
class Checkpoints : public Callback {
 public:
  /// Claims the folder. With `--resume`, opens the newest sound checkpoint, applies each option's policy to it, and
  /// moves the run to where it was saved.
  Checkpoints(Run& run, const StepPlan& plan);

  bool resumes() const { return resumed_.has_value(); }
  /// Checks that all ranks see one folder, and gives them their shares of what was saved, if anything.
  void restore() const;

  void afterStep(StepReport& report) override;
  void atEnd() override;

 private:
  void claimFolder();
  void prune() const;
  void continueFrom(const Checkpoint& saved);
  void save();

  Run& run_;
  const std::string& folder_;
  CheckpointContents contents_;  // But for what changes from step to step.
  std::optional<Checkpoint> resumed_;
  std::optional<FolderLock> lock_;  // Rank 0's.
  bool hasTriedToSave_ = true;      // Since the last step, if there has been one.
};

}  // namespace onnxfit
