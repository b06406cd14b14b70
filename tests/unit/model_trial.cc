#include "model_trial.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <mutex>

#include "base/error.h"
#include "engine/fit.h"
#include "model_export.h"

namespace onnxfit::test {
namespace {

/// By "kind/name". A weight's is its change, and the others have each step's values in turn.
using Readings = std::map<std::string, std::vector<double>>;
using Limits = std::map<std::string, double>;

struct Outcome {
  Readings readings;
  Limits largestWeights;
  int64_t accumulate = 1;
  DType narrowest = DType::F64;  ///< A quantised weight's shadow is float32 in any model.
  std::set<std::string> reached;
};

double largestOf(const std::vector<double>& values) {
  double largest = 0;
  for (double value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

/// A NaN is infinitely far from everything.
double distance(const std::vector<double>& a, const std::vector<double>& b) {
  double largest = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    largest = std::isnan(a[i] - b.at(i)) ? INFINITY : std::max(largest, std::abs(a[i] - b[i]));
  }
  return largest;
}

std::set<std::string> whatRan(const Rank& rank) {
  std::set<std::string> reached;
  for (const Executable* executable : rank.executables()) {
    for (const Node* node : executable->graph().nodes()) {
      reached.emplace(nameOf(node->op));
      for (const char* attribute : {"shared", "local"}) {
        if (node->attributes.has(attribute)) reached.insert(fmt::format("{} {}", attribute, nameOf(node->op)));
      }
      if (node->op == Op::Random && node->operands.size() > 1) reached.insert("random rows");
      if (node->op != Op::Fused) continue;
      for (const Node* inner : node->attributes.graph("body").nodes()) {
        reached.insert(fmt::format("fused {}", nameOf(inner->op)));
      }
    }
  }
  if (!rank.plan().batching.balancesBy.name.empty()) reached.insert("balanced replicas");
  for (const TrainedWeight& weight : rank.plan().weights) {
    const ShardSpec held = rank.plan().states.specOf(weight.name, 0);
    if (held.split) reached.insert(held.split->isEven() ? "even split" : "uneven split");
    if (!held.layout.isRowMajor()) reached.insert("weight layout");
    if (weight.accumulatedRows > 0) reached.insert("accumulated rows");
    if (weight.shardsUpdate) reached.insert("shard " + rank.plan().options.shard);
  }
  return reached;
}

/// Every rank must have the same bits.
std::vector<double> readState(Engine& engine, const std::string& name) {
  std::vector<std::vector<double>> values(engine.plan().mesh().ranks());
  engine.onEachRank([&](Rank& rank) { values[rank.communicator().rank()] = rank.read(name).reals(); });
  if (std::ranges::count(values, values[0]) != std::ssize(values)) fail("the ranks have different bits for {}", name);
  return values[0];
}

Outcome train(const Trial& trial) {
  Outcome outcome;
  outcome.narrowest = trial.floats;
  std::optional<Engine> engine;
  const auto record = [&](const StepReport& report) {
    outcome.readings["loss/steps"].push_back(report.loss);
    outcome.readings["gradient norm/steps"].push_back(report.gradient_norm.value_or(0));
    for (const std::string& name : engine->plan().states.namesOf(StateKind::Moment)) {
      std::ranges::copy(readState(*engine, name), back_inserter(outcome.readings[name]));
    }
  };
  TrainOptions options = trial.options;
  options.no_shuffle = true;
  engine.emplace(options, Observer{.step = record}, exportModel(trial.model, trial.floats, trial.fixedBatch));
  Run run(*engine, ArrayFile{"its data", trial.model.data}, {});
  fit(run);
  outcome.accumulate = engine->plan().options.accumulate;
  engine->keepRunning([&] {
    for (const StoredTensor& tensor : engine->module().tensors) {
      if (!tensor.isState()) continue;
      if (tensor.hasShadow()) outcome.narrowest = DType::F32;
      std::vector<double> values = readState(*engine, tensor.name);
      outcome.largestWeights["change/" + tensor.name] = largestOf(values);
      const Tensor before = tensor.hasShadow() ? tensor.grid->decode() : tensor.value;
      for (int64_t i = 0; i < before.size(); ++i) values[i] -= before.real(i);
      outcome.readings["change/" + tensor.name] = values;
    }
  });
  std::mutex mutex;
  engine->onEachRank([&](Rank& rank) {
    const std::lock_guard lock(mutex);
    outcome.reached.merge(whatRan(rank));
  });
  return outcome;
}

Outcome trainOnUsefulMesh(Trial trial) try { return train(trial); } catch (const UserError& error) {
  const std::string_view message = error.what();
  if (message.find("gains nothing") == std::string_view::npos) throw;
  (message.starts_with("--pipeline") ? trial.options.pipeline : trial.options.tensor_parallel) -= 1;
  return trainOnUsefulMesh(trial);
}

/// One device, in float64, with no optional pass. Micro-batches stay only where they are allowed to change the result.
Trial onOracle(Trial trial, int64_t accumulate) {
  static_cast<ShardOptions&>(trial.options) = {};
  trial.options.replicas = 1;
  trial.options.device = "reference";
  trial.options.layouts = trial.options.recompute = "none";
  trial.options.accumulate = trial.model.mixesExamples ? accumulate : 1;
  trial.floats = DType::F64;
  return trial;
}

double roundingOf(DType floats) {
  return floats == DType::F32 ? std::numeric_limits<float>::epsilon() : std::numeric_limits<double>::epsilon();
}

/// In these floats, with every weight and input moved by a few of their last bits.
Trial nudged(Trial trial, DType floats, uint64_t seed) {
  const double share = 4 * roundingOf(floats);
  trial.floats = floats;
  Random random(seed);
  for (NamedTensors* tensors : {&trial.model.weights, &trial.model.data}) {
    for (auto& [name, tensor] : *tensors) {
      if (!isFloat(tensor.dtype()) || name == "labels") continue;
      Tensor moved = randomTensor(random, {DType::F64, tensor.shape()});
      for (int64_t i = 0; i < moved.size(); ++i) moved.setReal(i, tensor.real(i) * (1 + share * moved.real(i)));
      tensor = moved;
    }
  }
  return trial;
}

/// A share of each tensor's largest element. A gradient that should be zero is all rounding, so a small tensor is
/// judged by the others of its kind.
Limits limitsFor(const Outcome& expected, DType floats) {
  const double tolerance = floats == DType::F32 ? 5e-5 : 1e-11;
  const auto kindOf = [](const std::string& name) { return name.substr(0, name.find('/')); };
  Limits ofKind;
  for (const auto& [name, values] : expected.readings) {
    ofKind[kindOf(name)] = std::max(ofKind[kindOf(name)], largestOf(values));
  }
  Limits limits;
  for (const auto& [name, values] : expected.readings) {
    limits[name] = tolerance * std::max({largestOf(values), 0.2 * ofKind[kindOf(name)], 1e-4});
  }
  for (const auto& [name, largest] : expected.largestWeights) limits[name] += 2 * roundingOf(floats) * largest;
  return limits;
}

/// Adam passes the rounding of a first moment on to its weight, magnified, and LAMB magnifies it again.
void allowForMoments(const Outcome& actual, const Outcome& expected, const TrainOptions& options, Limits& limits) {
  const double trust = options.optimizer == "lamb" ? 1 / options.weight_decay : 1;
  const double gain =
      static_cast<double>(options.steps.value()) * trust * options.lr / (options.eps.value() * (1 - options.beta1));
  for (const auto& [name, values] : expected.readings) {
    if (!name.starts_with("onnxfit::m/")) continue;
    limits.at("change" + name.substr(name.find('/'))) += gain * distance(actual.readings.at(name), values);
  }
}

std::string faultsOf(const Readings& actual, const Readings& expected, const Limits& limits) {
  if (keysOf(actual) != keysOf(expected)) return "other tensors have trained";
  std::string faults;
  for (const auto& [name, values] : expected) {
    const double error = distance(actual.at(name), values);
    if (error <= limits.at(name)) continue;
    faults += fmt::format("{} is up to {:.3g} and off by {:.3g}, but may be by {:.3g}\n", name, largestOf(values),
                          error, limits.at(name));
  }
  return faults;
}

}  // namespace

TrialResult runTrial(const Trial& trial) try {
  const Outcome actual = trainOnUsefulMesh(trial);
  const Trial plain = onOracle(trial, actual.accumulate);
  const Outcome expected = train(plain);
  Limits limits = limitsFor(expected, actual.narrowest);
  allowForMoments(actual, expected, trial.options, limits);
  TrialResult result{.fault = faultsOf(actual.readings, expected.readings, limits), .reached = actual.reached};

  // A ReLU's input may be within rounding of zero, or a step may overshoot. Then the oracle itself moves as far.
  constexpr int kNudges = 12;
  const Limits tight = limits;
  for (int attempt = 0; attempt < kNudges && !result.fault.empty(); ++attempt) {
    for (const auto& [name, values] : train(nudged(plain, trial.floats, attempt)).readings) {
      limits[name] = std::max(limits[name], tight.at(name) + 4 * distance(values, expected.readings.at(name)));
    }
    result.fault = faultsOf(actual.readings, expected.readings, limits);
    result.isIllConditioned = result.fault.empty();
  }
  return result;
} catch (const std::exception& error) {
  return {.fault = error.what()};
}

}  // namespace onnxfit::test
