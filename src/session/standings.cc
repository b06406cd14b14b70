#include "session/standings.h"

#include <sstream>

#include "base/error.h"

namespace onnxfit {
namespace {

using Entry = Standings::Entry;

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

bool beats(const Entry& entry, const Entry& best, const TrainOptions& options) {
  if (best.step == 0) return true;
  const Evaluation& own = entry.evaluation;
  return options.monitor == "loss" ? own.loss < best.evaluation.loss : own.accuracy > best.evaluation.accuracy;
}

std::string bestName(const std::string& weight) { return "onnxfit::best/" + weight; }

std::map<std::string, TensorType> keptWeights(const TrainingSetup& setup) {
  std::map<std::string, TensorType> weights;
  if (!setup.options().keep_best) return weights;
  for (const StoredTensor& tensor : setup.tensors()) {
    if (tensor.isState() && tensor.role != StoredTensor::Role::Frozen) weights[tensor.name] = stateType(tensor);
  }
  return weights;
}

void copyState(Session& session, const std::string& from, const std::string& to, const TensorType& type) {
  const Tensor value = session.read(from, type);
  session.write(to, type, [&](Chunk chunk) { return chunkOf(value, chunk); });
}

}  // namespace

Settings Standings::toSettings() const {
  return {{"best", toText(best)}, {"latest", toText(latest)}, {"misses", std::to_string(misses)}};
}

Standings Standings::fromSettings(const Settings& settings) {
  const auto text = [&](const char* name) { return settings.contains(name) ? settings.at(name) : ""; };
  return {entryFrom(text("best")), entryFrom(text("latest")), std::strtoll(text("misses").c_str(), nullptr, 10)};
}

void checkEvaluationOptions(const TrainOptions& options, const LossSpec& loss) {
  if (options.eval_every.value_or(1) < 1) reject("--eval-every must be at least 1");
  if (options.early_stopping.value_or(1) < 1) reject("--early-stopping must be at least 1");
  if (options.monitor != "loss" && options.monitor != "accuracy") {
    reject("--monitor must be loss or accuracy, not \"{}\"", options.monitor);
  }
  if (options.monitor == "accuracy" && !loss.hasAccuracy()) {
    reject("--loss {} has no accuracy to monitor. Use --monitor loss.", options.loss);
  }
  if (options.eval_data.empty() && (options.keep_best || options.early_stopping || options.eval_every)) {
    reject("{} must be used with --eval-data FILE", options.keep_best        ? "--keep-best"
                                                    : options.early_stopping ? "--early-stopping"
                                                                             : "--eval-every");
  }
}

std::map<std::string, TensorType> bestWeightStates(const TrainingSetup& setup) {
  std::map<std::string, TensorType> states;
  for (const auto& [name, type] : keptWeights(setup)) states[bestName(name)] = type;
  return states;
}

int64_t bestWeightBytes(const TrainingSetup& setup, const Compiler& compiler) {
  int64_t bytes = 0;
  for (const auto& [name, type] : bestWeightStates(setup)) {
    bytes += compiler.holding(name, type, compiler.distribution().rank).chunk.count * byteSize(type.dtype);
  }
  return bytes;
}

void recordEvaluation(Session& session, const TrainingSetup& setup, Standings& standings, Entry entry,
                      bool isScheduled) {
  // Other processors may round differently, so all go by the first replica's figures.
  standings.latest = entryFrom(session.communicator().gatherText(toText(entry))[0]);
  if (!isScheduled) return;
  if (!beats(standings.latest, standings.best, setup.options())) {
    ++standings.misses;
    return;
  }
  standings.best = standings.latest;
  standings.misses = 0;
  for (const auto& [name, type] : keptWeights(setup)) copyState(session, name, bestName(name), type);
}

std::optional<Evaluation> settleWeights(Session& session, const TrainingSetup& setup, const Standings& standings,
                                        int64_t lastStep, const Observer& observer) {
  const TrainOptions& options = setup.options();
  const Entry& best = standings.best;
  if (standings.callsForStop(options)) {
    notify(observer, fmt::format("Stopped early, after step {}: the held-out {} has not improved since step {}.",
                                 lastStep, options.monitor, best.step));
  }
  const bool isEvaluated = lastStep > 0 && standings.latest.step == lastStep;
  if (!options.keep_best || best.step == 0 || best.step == lastStep ||
      (isEvaluated && beats(standings.latest, best, options))) {
    return isEvaluated ? std::optional(standings.latest.evaluation) : std::nullopt;
  }
  notify(observer,
         fmt::format("Keeping the weights of step {}, which had the best held-out {}.", best.step, options.monitor));
  for (const auto& [name, type] : keptWeights(setup)) copyState(session, bestName(name), name, type);
  return best.evaluation;
}

}  // namespace onnxfit
