#include "session/checkpoints.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "checkpoint/folder.h"
#include "session/job.h"

namespace onnxfit {
namespace {

using Role = StoredTensor::Role;

constexpr const char* kSkippedSteps = "skipped steps";

Settings pick(const Settings& all, std::initializer_list<const char*> flags) {
  Settings some;
  for (const char* flag : flags) some[flag] = all.at(flag);
  return some;
}

CheckpointContents contentsOf(const TrainingSetup& setup) {
  Settings flags = describe(setup.options());
  flags["--eps"] = fmt::format("{}", setup.optimizer().epsilon());
  flags["--rho"] = fmt::format("{}", setup.optimizer().rho());
  CheckpointContents contents{
      .settings = {
          {"model", pick(flags, {"--head", "--pool", "--lora", "--lora-alpha"})},
          {"optimizer", pick(flags, {"--optimizer", "--momentum", "--nesterov", "--beta1", "--beta2", "--eps",
                                     "--no-bias-correction", "--max-weight-norm", "--rho"})},
          {"schedule", pick(flags, {"--lr", "--schedule", "--warmup", "--weight-decay", "--clip-norm", "--batch-size",
                                    "--sparse-updates", "--lr-for"})},
          {"run", pick(flags, {"--keep-best"})},
          {"random", pick(flags, {"--seed", "--no-shuffle"})},
          {"data",
           {{"checksum", fingerprint(setup.data().arrays())}, {"examples", std::to_string(setup.data().size())}}},
      }};
  contents.settings["model"]["checksum"] = fingerprint(setup.model());
  contents.settings["evaluation"] =
      pick(flags, {"--monitor", "--loss", "--label-smoothing", "--class-weights", "--temperature"});
  contents.settings["evaluation"]["checksum"] = setup.heldOut() ? fingerprint(setup.heldOut()->arrays()) : "";
  contents.tensors = bestWeightStates(setup);
  for (const StoredTensor& tensor : setup.tensors()) {
    if (!tensor.isState() || tensor.role == Role::Frozen) continue;
    contents.tensors[tensor.name] = stateType(tensor);
    if (tensor.role != Role::Trained) continue;
    for (const std::string& name : setup.optimizer().stateNames(tensor.name))
      contents.tensors[name] = stateType(tensor);
  }
  return contents;
}

std::optional<std::string> findSaved(const Checkpoint& saved, const std::string& topic, const std::string& name) {
  const auto& settings = saved.contents().settings;
  if (!settings.contains(topic) || !settings.at(topic).contains(name)) return std::nullopt;
  return settings.at(topic).at(name);
}

std::string savedValue(const Checkpoint& saved, const std::string& topic, const std::string& name) {
  const std::optional<std::string> value = findSaved(saved, topic, name);
  if (!value) reject("{}: the checkpoint is damaged: it does not give the {}'s {}", saved.path(), topic, name);
  return *value;
}

std::string withValue(const std::string& flag, const std::string& value) {
  return value.empty() || value == "false" ? "no " + flag : value == "true" ? flag : flag + " " + value;
}

/// A clause about the checkpoint, for each flag of a topic that has changed.
std::vector<std::string> changedFlags(const Checkpoint& saved, const CheckpointContents& now,
                                      const std::string& topic) {
  std::vector<std::string> changes;
  for (const auto& [flag, value] : now.settings.at(topic)) {
    // A checkpoint may be older than a flag.
    const std::string before = findSaved(saved, topic, flag).value_or(value);
    if (!flag.starts_with("--") || before == value) continue;
    // The other settings follow from the kind of optimizer, so that goes first.
    changes.insert(
        flag == "--optimizer" ? changes.begin() : changes.end(),
        fmt::format("was saved with {}, and this run has {}", withValue(flag, before), withValue(flag, value)));
  }
  return changes;
}

std::string firstTensorDifference(const CheckpointContents& saved, const CheckpointContents& now) {
  // Its moments differ wherever a weight does, but it is the weight that the user knows.
  const auto isWeight = [](const std::string& name) { return !name.starts_with("onnxfit::"); };
  for (const bool weightsOnly : {true, false}) {
    for (const auto& [name, type] : now.tensors) {
      if (weightsOnly && !isWeight(name)) continue;
      if (!saved.tensors.contains(name)) return fmt::format("has no \"{}\", which this run trains", name);
      if (saved.tensors.at(name) == type) continue;
      return fmt::format("has \"{}\" as {}, and this model has it as {}", name, toString(saved.tensors.at(name)),
                         toString(type));
    }
    for (const auto& [name, type] : saved.tensors) {
      if ((isWeight(name) || !weightsOnly) && !now.tensors.contains(name)) {
        return fmt::format("has \"{}\", which this run does not train", name);
      }
    }
  }
  return "";
}

}  // namespace

RunCheckpoints::RunCheckpoints(const TrainingSetup& setup, const Observer& observer)
    : setup_(setup), start_{{}, setup.options().seed, !setup.options().no_shuffle} {
  const TrainOptions& options = setup.options();
  if (options.checkpoint_every.value_or(1) < 1) reject("--checkpoint-every must be at least 1");
  if (options.keep < 0) reject("--keep must not be negative");
  if (!hasFolder()) {
    if (options.resume || options.checkpoint_every) {
      reject("{} must be used with --checkpoint DIR", options.resume ? "--resume" : "--checkpoint-every");
    }
    return;
  }
  prepareCheckpointFolder(options.checkpoint);
  together([&] {
    if (rank() == 0) claimFolder(observer);
  });
  contents_ = contentsOf(setup);
  if (options.resume) resumed_ = Checkpoint::newestIn(options.checkpoint);
  if (resumed_) {
    requireSameRun(*resumed_);
    continueFrom(*resumed_, observer);
    if (rank() == 0) prune();
  } else if (options.resume) {
    notify(observer, fmt::format("{} holds no checkpoint, so this run starts afresh.", options.checkpoint));
  }
}

void RunCheckpoints::claimFolder(const Observer& observer) {
  const std::string& folder = setup_.options().checkpoint;
  if (!lock_.emplace(folder).isEnforced()) {
    notify(observer,
           fmt::format("The file system of {} has no locks, so make sure that no other run uses it.", folder));
  }
  if (const std::vector<SavedStep> saved = savedStepsIn(folder); !saved.empty() && !setup_.options().resume) {
    reject("{} already holds a checkpoint, of step {}. Add --resume to continue that run, or choose another folder.",
           folder, saved.front().step);
  }
  clearInterruptedSaves(folder);
  for (const std::string& report : Checkpoint::setAsideDamagedIn(folder)) notify(observer, report);
}

// The newest has just been written or read through, so a sound one always stays.
void RunCheckpoints::prune() const {
  if (setup_.options().keep > 0) keepNewest(setup_.options().checkpoint, setup_.options().keep);
}

void RunCheckpoints::requireSameRun(const Checkpoint& saved) const {
  const auto refuse = [&](std::string_view what, const std::string& difference) {
    reject("{} is a checkpoint of another {}: it {}. Resume as it was started, or choose another --checkpoint folder.",
           saved.path(), what, difference);
  };
  for (const char* topic : {"optimizer", "model", "run"}) {
    for (const std::string& change : changedFlags(saved, contents_, topic)) refuse(topic, change);
  }
  if (const std::string difference = firstTensorDifference(saved.contents(), contents_); !difference.empty()) {
    refuse("model", difference);
  }
  // The frozen weights and the graph are not saved, so they must be the same.
  if (savedValue(saved, "model", "checksum") != contents_.settings.at("model").at("checksum")) {
    refuse("model", fmt::format("was started from a file with other contents than {}", setup_.model().path));
  }
}

void RunCheckpoints::continueFrom(const Checkpoint& saved, const Observer& observer) {
  start_.position = saved.contents().position;
  const std::string skipped = findSaved(saved, "optimizer", kSkippedSteps).value_or("0");
  start_.position.skipped = std::clamp<int64_t>(std::strtoll(skipped.c_str(), nullptr, 10), 0, start_.position.step);
  notify(observer, fmt::format("Resuming from {}, after step {}.", saved.path(), start_.position.step));
  for (const std::string& change : changedFlags(saved, contents_, "schedule")) {
    notify(observer, fmt::format("The checkpoint {}, which holds from here on.", change));
  }
  for (const std::string& change : changedFlags(saved, contents_, "random")) {
    notify(observer, fmt::format("The checkpoint {}. The checkpoint's still holds.", change));
  }
  const std::string seed = savedValue(saved, "random", "--seed");
  std::from_chars(seed.data(), seed.data() + seed.size(), start_.seed);
  start_.shuffles = savedValue(saved, "random", "--no-shuffle") != "true";
  contents_.settings["random"] = saved.contents().settings.at("random");

  resumeStandings(saved, observer);

  const bool isSameData = savedValue(saved, "data", "checksum") == contents_.settings["data"]["checksum"];
  if (isSameData && start_.position.example < setup_.data().size()) return;
  notify(observer, fmt::format("{} is not the data that the checkpoint was saved with, so its epoch starts again.",
                               setup_.data().path()));
  start_.position.example = 0;
}

void RunCheckpoints::resumeStandings(const Checkpoint& saved, const Observer& observer) {
  const auto& settings = saved.contents().settings;
  if (!settings.contains("standings")) return;
  const Standings standings = within(saved.path(), [&] { return Standings::fromSettings(settings.at("standings")); });
  const auto isUnchanged = [&](const auto& now) {
    return findSaved(saved, "evaluation", now.first).value_or(now.second) == now.second;
  };
  const TrainOptions& options = setup_.options();
  if (std::ranges::all_of(contents_.settings.at("evaluation"), isUnchanged)) {
    start_.standings = standings;
  } else if (standings.best.step > 0 && (options.keep_best || options.early_stopping)) {
    notify(observer, "The held-out data or its measure has changed, so the earlier evaluations no longer count.");
  }
}

void RunCheckpoints::restore(Session& session) const {
  if (!contents_.tensors.empty()) checkCheckpointFolderIsShared(setup_.options().checkpoint, session.communicator());
  if (!resumed_) return;
  for (const auto& [name, type] : contents_.tensors) {
    session.write(name, type, std::bind_front(&Checkpoint::read, &*resumed_, name));
  }
}

bool RunCheckpoints::isDue(const Trainer& trainer) const {
  const std::optional<int64_t> every = setup_.options().checkpoint_every;
  return hasFolder() && (trainer.isDone() || (every && trainer.state().position.step % *every == 0));
}

std::string RunCheckpoints::save(Session& session, const Trainer& trainer) const {
  CheckpointContents contents = contents_;
  contents.position = trainer.state().position;
  contents.settings["optimizer"][kSkippedSteps] = std::to_string(contents.position.skipped);
  contents.settings["schedule"]["total steps"] = std::to_string(trainer.totalSteps());
  contents.settings["standings"] = trainer.state().standings.toSettings();
  const std::string& folder = setup_.options().checkpoint;
  saveCheckpoint(
      folder, contents, session.communicator(),
      [&](const std::string& name) { return session.ownChunk(name, contents.tensors.at(name)); },
      [&](const std::string& name) { return session.readOwnChunk(name, contents.tensors.at(name)); });
  if (session.communicator().rank() == 0) prune();
  return pathOfStep(folder, contents.position.step);
}

}  // namespace onnxfit
