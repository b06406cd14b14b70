#include "engine/checkpoints.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/notice.h"
#include "checkpoint/autosave.h"
#include "comm/job.h"
#include "engine/resume_policy.h"

namespace onnxfit {
namespace {

constexpr const char* kSkippedSteps = "skipped steps";
constexpr const char* kBestMetricTopic = "standings";
constexpr const char* kMetadataTopic = "metadata";

std::chrono::duration<double> intervalOf(const TrainOptions& options) {
  constexpr double kDefaultMinutes = 10;
  const double minutes = options.checkpoint_minutes.value_or(options.checkpoint_every ? 0 : kDefaultMinutes);
  return std::chrono::duration<double>(minutes > 0 ? 60 * minutes : INFINITY);
}

}  // namespace

Checkpoints::Checkpoints(Run& run, const StepPlan& plan)
    : run_(run), isAutosave_(run.options.checkpoint.empty()), folder_(run.options.checkpoint) {
  const Observer& observer = run.engine.observer();
  const bool resumes = run.options.resume;
  if (isAutosave_) {
    const std::string output = fromAllRanks(run.output)[0];
    if (output.empty() && resumes) reject("--resume must be used with --checkpoint");
    if (output.empty()) return;
    folder_ = autosaveFolderOf(output);
  }
  const int64_t earlier = isAutosave_ ? findEarlierAutosave() : 0;
  if (!isAutosave_ || (resumes && earlier > 0)) open(plan, resumes);
  if (resumes && !resumed_) notify(observer, "{} holds no checkpoint, so this run starts afresh.", folder_);
  if (!resumes && earlier > 0) {
    warn(observer, "{} holds step {} of an unfinished run, which --resume would continue. This run starts afresh.",
         folder_, earlier);
  }
}

int64_t Checkpoints::findEarlierAutosave() const {
  std::vector<SavedStep> saved;
  // A folder that cannot be read is only a fault in a run that is to resume from it.
  const std::exception_ptr fault = faultOf([&] {
    if (rank() == 0) saved = savedStepsIn(folder_);
  });
  if (fault && run_.options.resume) std::rethrow_exception(fault);
  return largestOnAnyRank(saved.empty() ? 0 : saved.front().step);
}

void Checkpoints::open(const StepPlan& plan, bool resumes) {
  together([&] {
    if (rank() == 0) claimFolder(resumes);
  });
  contents_ = describeRun(run_, plan);
  if (resumes) resumed_ = Checkpoint::newestIn(folder_);
  if (resumed_) {
    requireSameRun(*resumed_, contents_, run_);
    continueFrom(*resumed_);
    if (rank() == 0) prune();
  }
  requireAgreement([&] { return Settings{{"the step to resume from", std::to_string(run_.position.step)}}; });
  if (isAutosave_) run_.end.autosaveFolder = folder_;
  isOpen_ = true;
}

void Checkpoints::claimFolder(bool resumes) {
  const Observer& observer = run_.engine.observer();
  if (const std::string earlier = isAutosave_ && !resumes ? makeAutosaveFolder(folder_) : ""; !earlier.empty())
    warn(observer, "The unfinished run in {} has been moved to {}.", folder_, earlier);
  prepareCheckpointFolder(folder_);
  if (!lock_.emplace(folder_).isEnforced()) {
    warn(observer, "The file system of {} has no locks, so make sure that no other run uses it.", folder_);
  }
  if (const std::vector<SavedStep> saved = savedStepsIn(folder_); !saved.empty() && !resumes) {
    reject("{} already holds a checkpoint, of step {}. Add --resume to continue that run, or choose another folder.",
           folder_, saved.front().step);
  }
  clearInterruptedSaves(folder_);
  for (const std::string& report : Checkpoint::setAsideDamagedIn(folder_)) warn(observer, "{}", report);
}

// The newest has just been written or read through, so a sound one always stays.
void Checkpoints::prune() const {
  const int64_t count = isAutosave_ ? 1 : run_.options.keep;
  if (count > 0) keepNewest(folder_, count);
}

void Checkpoints::continueFrom(const Checkpoint& saved) {
  const Observer& observer = run_.engine.observer();
  RunPosition& position = run_.position = saved.contents().position;
  const std::string skipped = findSaved(saved, "optimizer", kSkippedSteps).value_or("0");
  position.skipped = std::clamp<int64_t>(std::strtoll(skipped.c_str(), nullptr, 10), 0, position.step);
  run_.end.checkpoint = {position.step, saved.path()};
  if (const auto& settings = saved.contents().settings; settings.contains(kMetadataTopic)) {
    Provenance trained = Provenance::of(run_.module->model, settings.at(kMetadataTopic));
    trained.path = saved.path();
    for (const Provenance* data : {&run_.provenance, &run_.heldOutProvenance}) trained.requireSameMeaning(*data);
    run_.inheritMetadata(settings.at(kMetadataTopic));
  }
  notify(observer, "Resuming from {}, after step {}.", saved.path(), position.step);

  const bool isSameMetric = reconcileOptions(saved, contents_, run_);
  if (const auto& settings = saved.contents().settings; settings.contains(kBestMetricTopic)) {
    const BestMetric metric =
        within(saved.path(), [&] { return BestMetric::fromSettings(settings.at(kBestMetricTopic)); });
    if (isSameMetric) {
      run_.metric = metric;
    } else if (metric.best.step > 0 && (run_.options.keep_best || run_.options.early_stopping)) {
      warn(observer, "The held-out data or its measure has changed, so the earlier evaluations no longer count.");
    }
  }

  if (run_.data.isStream()) position.example = 0;
  const bool isSameData = findSaved(saved, "data", "checksum") == contents_.settings["data"]["checksum"];
  if (isSameData && position.example < run_.data.size()) return;
  warn(observer, "{} is not the data that the checkpoint was saved with, so its epoch starts again.", run_.data.name());
  position.example = 0;
}

void Checkpoints::restore() const {
  if (!isOpen_) return;
  if (resumed_) run_.engine.noteTraining();
  run_.engine.onEachRank([&](Rank& rank) {
    checkCheckpointFolderIsShared(folder_, rank.communicator());
    if (!resumed_) return;
    for (const auto& [name, type] : contents_.tensors)
      rank.write(name, std::bind_front(&Checkpoint::read, &*resumed_, name));
  });
}

void Checkpoints::beforeStep(StepRequest& request) {
  if (folder_.empty()) return;
  const std::optional<int64_t> every = run_.options.checkpoint_every;
  // The ranks' clocks differ, so the first to run out decides for all.
  const bool isLate = largestOnAnyRank(Clock::now() - lastTriedAt_ >= intervalOf(run_.options) ? 1 : 0) == 1;
  run_.isSaveDue = isLate || (every && (request.before.step + 1) % *every == 0);
}

void Checkpoints::afterStep(StepReport& /*report*/) {
  if (run_.isDone() ? !isAutosave_ : run_.isSaveDue) save();
}

void Checkpoints::atEnd() {
  const bool hasNews =
      run_.position.step > run_.origin.step && !run_.end.isSaved() && lastTriedStep_ != run_.position.step;
  if (isOpen_ && hasNews && !run_.end.isComplete) save();
}

void Checkpoints::save() {
  if (run_.isDiverged) return;
  lastTriedStep_ = run_.position.step;
  if (isAutosave_) {
    autosave();
  } else if (const std::string failure = write(); run_.end.failure.empty()) {
    run_.end.failure = failure;
  }
  lastTriedAt_ = Clock::now();
}

void Checkpoints::autosave() {
  std::string failure;
  try {
    if (!isOpen_) together([&] { open(run_.engine.plan(), /*resumes=*/false); });
    failure = write();
  } catch (const Error& error) {
    failure = error.what();
  }
  if (std::exchange(didAutosave_, failure.empty()) == failure.empty()) return;
  const Observer& observer = run_.engine.observer();
  if (!failure.empty()) return warn(observer, "The run goes on, but could not be saved in {}: {}", folder_, failure);
  notify(observer, "The run is saved in {} until it succeeds. If it is cut short, start it again with --resume.",
         folder_);
}

std::string Checkpoints::write() {
  CheckpointContents contents = contents_;
  contents.position = run_.position;
  contents.settings["optimizer"][kSkippedSteps] = std::to_string(contents.position.skipped);
  contents.settings["schedule"]["total steps"] = std::to_string(run_.lastStep);
  contents.settings[kBestMetricTopic] = run_.metric.toSettings();
  contents.settings[kMetadataTopic] = run_.metadata;
  std::string failure = run_.engine.fromFirstRank([&](Rank& rank) {
    return rank.communicator().attempt([&] {
      saveCheckpoint(folder_, contents, rank.communicator(), std::bind_front(&Rank::ownChunk, &rank),
                     std::bind_front(&Rank::readOwnChunk, &rank));
      if (rank.communicator().rank() == 0) prune();
    });
  });
  if (failure.empty()) run_.end.checkpoint = {contents.position.step, pathOfStep(folder_, contents.position.step)};
  return failure;
}

}  // namespace onnxfit
