#include "engine/held_out.h"

#include <cmath>
#include <sstream>

#include "base/notice.h"
#include "comm/job.h"
#include "engine/as_written.h"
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
  if (run_.isDiverged) return false;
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

Evaluation HeldOutEvaluation::asWritten(const Evaluation& exact) const {
  constexpr double kLeastChangeTold = 0.01;
  const Observer& observer = run_.engine.observer();
  const bool writesOnlyAdapter = !run_.output.empty() && run_.options.out.empty();
  Evaluation written = exact;
  try {
    together([&] { written = evaluateAsWritten(run_.engine, *run_.heldOut, !writesOnlyAdapter).value_or(exact); });
  } catch (const UserError& error) {
    warn(observer, "The last figures are from before the weights are rounded for the file: {}", error.what());
  }
  if (written.loss - exact.loss > kLeastChangeTold * std::abs(exact.loss)) {
    warn(observer,
         "Rounding the weights to the file's 16-bit floats raises the held-out loss from {:.4g} to {:.4g}. To avoid "
         "that, train a float32 export.",
         exact.loss, written.loss);
  }
  return written;
}

void HeldOutEvaluation::atStart() {
  if (run_.position.step == 0 && largestOnAnyRank(run_.options.report.empty() ? 0 : 1) > 0)
    run_.start = evaluate(run_.engine, run_.heldOut.value());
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
  if (isScheduled) {
    metric.misses = isBest(metric.latest) ? 0 : metric.misses + 1;
    if (metric.misses == 0) metric.best = metric.latest;
    if (metric.misses == 0 && run_.options.keep_best) copyWeights(/*toBest=*/true);
  }
  if (run_.isDone() && !wantsBestWeights()) report.evaluation = last_ = asWritten(metric.latest.evaluation);
}

bool HeldOutEvaluation::wantsBestWeights() const {
  const auto& [best, latest, misses] = run_.metric;
  const int64_t step = run_.position.step;
  return run_.hasBestWeights() && best.step != step && !(latest.step == step && isBest(latest));
}

void HeldOutEvaluation::atEnd() {
  RunEnd& end = run_.end;
  // A run that was only stopped goes on from its last weights, if a checkpoint or a Model has them.
  if (!end.isComplete && !end.fault && (end.isSaved() || run_.output.empty())) return;
  const auto& [best, latest, misses] = run_.metric;
  const Observer& observer = run_.engine.observer();
  if (end.isComplete && run_.hasStoppedEarly()) {
    notify(observer, "Stopped early, after step {}: the held-out {} has not improved since step {}.", end.step,
           run_.options.monitor, best.step);
  }
  const Entry& kept = wantsBestWeights() ? best : latest;
  if (wantsBestWeights()) {
    copyWeights(/*toBest=*/false);
    end.step = best.step;
    notify(observer, "Keeping the weights of step {}, which had the best held-out {}.", best.step,
           run_.options.monitor);
  }
  if (end.isComplete && end.step > 0 && kept.step == end.step)
    end.result.evaluation = last_ ? *last_ : asWritten(kept.evaluation);
}

}  // namespace onnxfit
