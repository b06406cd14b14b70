#include "engine/held_out.h"

#include <sstream>

#include "base/notice.h"
#include "comm/job.h"
#include "engine/evaluation.h"

namespace onnxfit {
namespace {

using Entry = BestMetric::Entry;

/// Exact, since a double is written with all the digits that it needs.
std::string toText(const Entry& entry) {
  const auto& [loss, accuracy, examples] = entry.evaluation;
  return fmt::format("{} {} {}{}", entry.step, examples, loss, accuracy ? fmt::format(" {}", *accuracy) : "");
}

Entry entryFrom(const std::string& text) {
  std::istringstream words(text);
  words.imbue(std::locale::classic());
  Entry entry;
  words >> entry.step >> entry.evaluation.examples >> entry.evaluation.loss;
  if (!words) reject("the checkpoint is damaged: \"{}\" is not an evaluation", text);
  if (double accuracy = 0; words >> accuracy) entry.evaluation.accuracy = accuracy;
  return entry;
}

}  // namespace

Settings BestMetric::toSettings() const {
  return {{"best", toText(best)}, {"latest", toText(latest)}, {"misses", std::to_string(misses)}};
}

BestMetric BestMetric::fromSettings(const Settings& settings) {
  const auto text = [&](const char* name) { return settings.contains(name) ? settings.at(name) : ""; };
  return {entryFrom(text("best")), entryFrom(text("latest")), std::strtoll(text("misses").c_str(), nullptr, 10)};
}

bool HeldOutEvaluation::isBest(const Entry& entry) const {
  const auto& [step, best] = run_.metric.best;
  return step == 0 || (run_.options.monitor == "loss" ? entry.evaluation.loss < best.loss
                                                      : entry.evaluation.accuracy > best.accuracy);
}

void HeldOutEvaluation::copyWeights(bool toBest) const {
  run_.engine.onEachRank([&](Rank& rank) {
    for (const std::string& best : rank.plan().states.namesOf(StateKind::BestWeight)) {
      const std::string& weight = rank.plan().states.at(best).owner;
      rank.write(toBest ? best : weight, rank.read(toBest ? weight : best));
    }
  });
}

void HeldOutEvaluation::afterStep(StepReport& report) {
  const std::optional<int64_t> every = run_.options.eval_every;
  const bool isScheduled = every ? report.step % *every == 0 : run_.position.example == 0;
  if (!isScheduled && !run_.isDone()) return;
  report.evaluation = evaluate(run_.engine, run_.heldOut.value());
  BestMetric& metric = run_.metric;
  // Other processors may round differently, so all go by rank 0's figures.
  metric.latest = entryFrom(fromAllRanks(toText({report.step, *report.evaluation}))[0]);
  // An evaluation that only happens because the run ends here must leave no trace in a run that resumes.
  if (!isScheduled) return;
  metric.misses = isBest(metric.latest) ? 0 : metric.misses + 1;
  if (metric.misses > 0) return;
  metric.best = metric.latest;
  if (run_.options.keep_best) copyWeights(/*toBest=*/true);
}

void HeldOutEvaluation::atEnd() {
  if (!run_.end.isComplete) return;
  const auto& [best, latest, misses] = run_.metric;
  const TrainOptions& options = run_.options;
  const int64_t step = run_.position.step;
  if (run_.hasStoppedEarly()) {
    notify(run_.engine.observer(), "Stopped early, after step {}: the held-out {} has not improved since step {}.",
           step, options.monitor, best.step);
  }
  const bool isEvaluated = step > 0 && latest.step == step;
  if (isEvaluated) run_.end.result.evaluation = latest.evaluation;
  if (!options.keep_best || best.step == 0 || best.step == step || (isEvaluated && isBest(latest))) return;
  notify(run_.engine.observer(), "Keeping the weights of step {}, which had the best held-out {}.", best.step,
         options.monitor);
  copyWeights(/*toBest=*/false);
  run_.end.result.evaluation = best.evaluation;
}

}  // namespace onnxfit
