#include "engine/checkpoints.h"

#include <algorithm>

#include "base/notice.h"
#include "checkpoint/folder.h"
#include "comm/job.h"
#include "engine/resume_policy.h"

namespace onnxfit {
namespace {

constexpr const char* kSkippedSteps = "skipped steps";
constexpr const char* kBestMetricTopic = "standings";

}  // namespace

Checkpoints::Checkpoints(Run& run, const StepPlan& plan) : run_(run), folder_(run.options.checkpoint) {
  if (folder_.empty()) return;
  prepareCheckpointFolder(folder_);
  together([&] {
    if (rank() == 0) claimFolder();
  });
  contents_ = describeRun(run, plan);
  if (run.options.resume) resumed_ = Checkpoint::newestIn(folder_);
  if (resumed_) {
    requireSameRun(*resumed_, contents_, run);
    continueFrom(*resumed_);
    if (rank() == 0) prune();
  } else if (run.options.resume) {
    notify(run.engine.observer(), "{} holds no checkpoint, so this run starts afresh.", folder_);
  }
  requireAgreement([&] { return Settings{{"the step to resume from", std::to_string(run.position.step)}}; });
}

void Checkpoints::claimFolder() {
  const Observer& observer = run_.engine.observer();
  if (!lock_.emplace(folder_).isEnforced()) {
    notify(observer, "The file system of {} has no locks, so make sure that no other run uses it.", folder_);
  }
  if (const std::vector<SavedStep> saved = savedStepsIn(folder_); !saved.empty() && !run_.options.resume) {
    reject("{} already holds a checkpoint, of step {}. Add --resume to continue that run, or choose another folder.",
           folder_, saved.front().step);
  }
  clearInterruptedSaves(folder_);
  for (const std::string& report : Checkpoint::setAsideDamagedIn(folder_)) notify(observer, "{}", report);
}

// The newest has just been written or read through, so a sound one always stays.
void Checkpoints::prune() const {
  if (run_.options.keep > 0) keepNewest(folder_, run_.options.keep);
}

void Checkpoints::continueFrom(const Checkpoint& saved) {
  const Observer& observer = run_.engine.observer();
  RunPosition& position = run_.position = saved.contents().position;
  const std::string skipped = findSaved(saved, "optimizer", kSkippedSteps).value_or("0");
  position.skipped = std::clamp<int64_t>(std::strtoll(skipped.c_str(), nullptr, 10), 0, position.step);
  run_.end.checkpoint = saved.path();
  notify(observer, "Resuming from {}, after step {}.", saved.path(), position.step);

  const bool isSameMetric = reconcileOptions(saved, contents_, run_);
  if (const auto& settings = saved.contents().settings; settings.contains(kBestMetricTopic)) {
    const BestMetric metric =
        within(saved.path(), [&] { return BestMetric::fromSettings(settings.at(kBestMetricTopic)); });
    if (isSameMetric) {
      run_.metric = metric;
    } else if (metric.best.step > 0 && (run_.options.keep_best || run_.options.early_stopping)) {
      notify(observer, "The held-out data or its measure has changed, so the earlier evaluations no longer count.");
    }
  }

  if (run_.data.isStream()) position.example = 0;
  const bool isSameData = findSaved(saved, "data", "checksum") == contents_.settings["data"]["checksum"];
  if (isSameData && position.example < run_.data.data()->size()) return;
  notify(observer, "{} is not the data that the checkpoint was saved with, so its epoch starts again.",
         run_.data.name());
  position.example = 0;
}

void Checkpoints::restore() const {
  if (folder_.empty()) return;
  if (resumed_) run_.engine.noteTraining();
  run_.engine.onEachRank([&](Rank& rank) {
    checkCheckpointFolderIsShared(folder_, rank.communicator());
    if (!resumed_) return;
    for (const auto& [name, type] : contents_.tensors)
      rank.write(name, std::bind_front(&Checkpoint::read, &*resumed_, name));
  });
}

void Checkpoints::afterStep(StepReport& report) {
  const std::optional<int64_t> every = run_.options.checkpoint_every;
  run_.end.checkpoint.clear();
  hasTriedToSave_ = false;
  if (run_.isDone() || (every && report.step % *every == 0)) save();
}

void Checkpoints::atEnd() {
  if (!hasTriedToSave_) save();
}

void Checkpoints::save() {
  if (folder_.empty()) return;
  hasTriedToSave_ = true;
  CheckpointContents contents = contents_;
  contents.position = run_.position;
  contents.settings["optimizer"][kSkippedSteps] = std::to_string(contents.position.skipped);
  contents.settings["schedule"]["total steps"] = std::to_string(run_.lastStep);
  contents.settings[kBestMetricTopic] = run_.metric.toSettings();
  const std::string failure = run_.engine.fromFirstRank([&](Rank& rank) {
    return rank.communicator().attempt([&] {
      saveCheckpoint(folder_, contents, rank.communicator(), std::bind_front(&Rank::ownChunk, &rank),
                     std::bind_front(&Rank::readOwnChunk, &rank));
      if (rank.communicator().rank() == 0) prune();
    });
  });
  if (failure.empty()) run_.end.checkpoint = pathOfStep(folder_, contents.position.step);
  if (run_.end.failure.empty()) run_.end.failure = failure;
}

}  // namespace onnxfit
