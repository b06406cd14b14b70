#include "engine/resume_policy.h"

#include "base/notice.h"
#include "engine/fingerprint.h"

namespace onnxfit {
namespace {

/// The topic under which a checkpoint lists the options that have a policy. None for those that it need not know.
const char* topicOf(OnResume policy) {
  switch (policy) {
    case OnResume::NewHolds: return "schedule";
    case OnResume::NewMetric: return "evaluation";
    case OnResume::SavedHolds: return "random";
    case OnResume::OtherModel: return "model";
    case OnResume::OtherOptimizer: return "optimizer";
    case OnResume::OtherRun: return "run";
    default: return nullptr;
  }
}

std::string withValue(const Option& option, const std::string& value) {
  const std::string flag = spellOptions(option.flag());
  return value.empty() || value == "false" ? "no " + flag : value == "true" ? flag : flag + " " + value;
}

/// Calls `visit` with the saved value, and a clause about the checkpoint, for each of these options that has changed.
void forEachChange(const Checkpoint& saved, const CheckpointContents& now, const Options& options, OnResume policy,
                   const std::function<void(const Option&, const std::string&, const std::string&)>& visit) {
  for (const Option& option : options) {
    if (option.onResume != policy) continue;
    const std::string& value = now.settings.at(topicOf(policy)).at(option.flag());
    // A checkpoint may be older than an option, or than its present policy.
    for (const auto& [topic, settings] : saved.contents().settings) {
      const auto before = settings.find(option.flag());
      if (before == settings.end() || before->second == value) continue;
      visit(option, before->second,
            fmt::format("was saved with {}, and this run has {}", withValue(option, before->second),
                        withValue(option, value)));
    }
  }
}

std::string firstTensorDifference(const CheckpointContents& saved, const CheckpointContents& now,
                                  const Module& module) {
  // Its moments differ wherever a weight does, but it is the weight that the user knows.
  const auto isWeight = [&](const std::string& name) { return module.model.graph.storedTensor(name) != nullptr; };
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

std::optional<std::string> findSaved(const Checkpoint& saved, const std::string& topic, const std::string& name) {
  const auto& settings = saved.contents().settings;
  if (!settings.contains(topic) || !settings.at(topic).contains(name)) return std::nullopt;
  return settings.at(topic).at(name);
}

CheckpointContents describeRun(const Run& run, const StepPlan& plan) {
  using enum StateKind;
  TrainOptions options = run.options;
  options.eps = plan.optimizer.epsilon();
  options.rho = plan.optimizer.rho();
  options.temperature = temperatureOf(options);
  CheckpointContents contents{.tensors = plan.states.ofKinds({TrainedWeight, Statistic, Carried, Moment})};
  if (options.keep_best) contents.tensors.merge(plan.states.ofKinds({BestWeight}));
  for (const Option& option : optionsOf(options)) {
    if (const char* topic = topicOf(option.onResume)) contents.settings[topic][option.flag()] = option.text();
  }
  contents.settings["data"] = {{"checksum", fingerprint(run.data.contents())},
                               {"examples", std::to_string(run.data.size())}};
  contents.settings["model"]["checksum"] = fingerprint(run.module->model);
  contents.settings["evaluation"]["checksum"] = run.heldOut ? fingerprint(run.heldOut->contents()) : "";
  return contents;
}

void requireSameRun(const Checkpoint& saved, const CheckpointContents& now, const Run& run) {
  const auto refuse = [&](std::string_view what, const std::string& difference) {
    reject("{} is a checkpoint of another {}: it {}. Resume as it was started, or choose another --checkpoint folder.",
           saved.path(), what, difference);
  };
  TrainOptions options = run.options;
  for (const OnResume policy : {OnResume::OtherOptimizer, OnResume::OtherModel, OnResume::OtherRun}) {
    forEachChange(
        saved, now, optionsOf(options), policy,
        [&](const Option&, const std::string&, const std::string& clause) { refuse(topicOf(policy), clause); });
  }
  const std::string difference = firstTensorDifference(saved.contents(), now, *run.module);
  const bool isSameFile = findSaved(saved, "model", "checksum") == now.settings.at("model").at("checksum");
  const std::string flags = flagsToTrain(run.module->tensors, options, run.module->adaptation.has_value(),
                                         [&](const auto& name) { return saved.contents().tensors.contains(name); });
  if (isSameFile && !flags.empty()) {
    reject("{} is a checkpoint of another model: it {}. To resume it, add {}", saved.path(), difference, flags);
  }
  if (!difference.empty()) refuse("model", difference);
  // The frozen weights and the graph are not saved, so they must be the same.
  if (!isSameFile) {
    refuse("model", fmt::format("was started from a file with other contents than {}", run.module->model.path));
  }
}

bool reconcileOptions(const Checkpoint& saved, CheckpointContents& now, Run& run) {
  const std::string& heldOut = now.settings.at("evaluation").at("checksum");
  bool isSameMetric = findSaved(saved, "evaluation", "checksum").value_or(heldOut) == heldOut;
  for (const OnResume policy : {OnResume::NewHolds, OnResume::NewMetric, OnResume::SavedHolds}) {
    forEachChange(saved, now, optionsOf(run.options), policy,
                  [&](const Option& option, const std::string& before, const std::string& clause) {
                    isSameMetric &= policy != OnResume::NewMetric;
                    if (policy != OnResume::SavedHolds)
                      return warn(run.engine.observer(), "The checkpoint {}, which holds from here on.", clause);
                    warn(run.engine.observer(), "The checkpoint {}. The checkpoint's still holds.", clause);
                    within(saved.path(), [&] { option.parse(before); });
                    now.settings[topicOf(policy)][option.flag()] = before;
                  });
  }
  return isSameMetric;
}

}  // namespace onnxfit
