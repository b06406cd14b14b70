#pragma once

#include <chrono>

#include "checkpoint/checkpoint.h"
#include "checkpoint/lock.h"
#include "engine/run.h"

namespace onnxfit {

/// A run's dealings with its folder of checkpoints: what it starts from, and what it saves. Without `--checkpoint`,
/// that is the autosave folder beside the output, which is not made until a save is due, and whose failures end no run.
class Checkpoints : public Callback {
 public:
  /// Claims the folder. With `--resume`, opens the newest sound checkpoint, applies each option's policy to it, and
  /// moves the run to where it was saved.
  Checkpoints(Run& run, const StepPlan& plan);

  bool resumes() const { return resumed_.has_value(); }
  /// Checks that all ranks see one folder, and gives them their shares of what was saved, if anything.
  void restore() const;

  /// Sets the run's `isSaveDue`.
  void beforeStep(StepRequest& request) override;
  void afterStep(StepReport& report) override;
  void atEnd() override;

 private:
  using Clock = std::chrono::steady_clock;

  /// The step of the newest checkpoint that rank 0 finds in the autosave folder, or 0.
  int64_t findEarlierAutosave() const;
  void open(const StepPlan& plan, bool resumes);
  void claimFolder(bool resumes);
  void prune() const;
  void continueFrom(const Checkpoint& saved);
  /// Returns why it failed, or nothing.
  std::string write();
  void save();
  void autosave();

  Run& run_;
  bool isAutosave_;
  std::string folder_;  // Empty if the run has nowhere to save.
  bool isOpen_ = false;
  CheckpointContents contents_;  // But for what changes from step to step.
  std::optional<Checkpoint> resumed_;
  std::optional<FolderLock> lock_;  // Rank 0's.
  std::optional<int64_t> lastTriedStep_;
  Clock::time_point lastTriedAt_ = Clock::now();
  std::optional<bool> didAutosave_;  // At the last try. The user is only told when this changes.
};

}  // namespace onnxfit
