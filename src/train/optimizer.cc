#include "train/optimizer.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "base/error.h"
#include "ir/builder.h"

namespace onnxfit {
namespace {

/// The numbers that the host works out for each step, in double precision.
enum StepNumber : int64_t { kRate, kMeanCorrection, kDeviationCorrection, kStepNumbers };

std::string stepInputName(DType dtype) { return fmt::format("onnxfit::step.{}", shortNameOf(dtype)); }

Value stepNumber(Value weight, StepNumber which) {
  const Value numbers = input(weight.graph(), stepInputName(weight.dtype()), {weight.dtype(), {kStepNumbers}});
  return reshape(sliceAxis(numbers, 0, which, 1), {});
}

std::string stateName(std::string_view kind, const std::string& weight) {
  return fmt::format("onnxfit::{}/{}", kind, weight);
}

using Parameter = Optimizer::Parameter;

/// `changing`, but `fixed` where the parameter is fixed.
Value unlessFixed(const Parameter& parameter, Value changing, Operand fixed) {
  if (!parameter.isFixed) return changing;
  const Value rows = parameter.listedRows;
  return select(rows ? parameter.table->take(parameter.isFixed, rows) : parameter.isFixed, fixed, changing);
}

/// The part of the weight or of a moment that the update works on.
Value partOf(const Parameter& parameter, Value whole) {
  if (parameter.listedRows) return parameter.table->take(whole, parameter.listedRows);
  return parameter.isSharded ? placed(whole, "shard") : whole;
}

/// The part of a State that starts at zero, as the last step left it.
Value oldMoment(const Parameter& parameter, std::string_view kind) {
  return partOf(parameter, state(parameter.weight.graph(), stateName(kind, parameter.name), parameter.weight.type()));
}

/// Gives that part a new value, and returns it.
Value setMoment(const Parameter& parameter, std::string_view kind, Value value) {
  const Value kept = parameter.timesLookedUp ? unlessFixed(parameter, value, oldMoment(parameter, kind)) : value;
  value.graph().updates.push_back({stateName(kind, parameter.name), kept});
  return value;
}

Value decayingSum(const Parameter& parameter, std::string_view kind, double keep, Value addend) {
  return setMoment(parameter, kind, keep * oldMoment(parameter, kind) + addend);
}

Value runningSquare(const Parameter& parameter, std::string_view kind, double keep, Value x) {
  return decayingSum(parameter, kind, keep, (1 - keep) * x * x);
}

/// Only an update that skips the other rows can work on a list, and a shard does not end with a row. Otherwise the
/// list is spread out, which `fuseScatters` then does a tile at a time.
Parameter inFormOfUpdate(Parameter parameter) {
  if (parameter.listedRows && parameter.timesLookedUp && !parameter.isSharded) return parameter;
  if (parameter.listedRows) {
    const Value whole = parameter.table->spread({std::exchange(parameter.listedRows, {}), parameter.gradient});
    parameter.gradient = partOf(parameter, whole);
  }
  if (parameter.timesLookedUp) {
    const Value isSkipped = parameter.table->alongRows(equal(parameter.timesLookedUp, 0.0));
    parameter.isFixed = parameter.isFixed ? parameter.isFixed | isSkipped : isSkipped;
  }
  return parameter;
}

/// Over the whole original tensor.
Value sumOfSquares(const Parameter& parameter, Value x) {
  return parameter.splitOver ? allReduce(total(square(x)), *parameter.splitOver) : total(square(x));
}

void requireRange(bool holds, std::string_view flag, std::string_view range) {
  if (!holds) reject("{} must be {}", flag, range);
}

void checkOptions(const OptimizerOptions& options) {
  const auto isSize = [](double value) { return value >= 0 && std::isfinite(value); };
  requireRange(isSize(options.lr), "--lr", "0 or more");
  requireRange(isSize(options.momentum), "--momentum", "0 or more");
  requireRange(options.beta1 >= 0 && options.beta1 < 1, "--beta1", "at least 0 and below 1");
  requireRange(options.beta2 >= 0 && options.beta2 < 1, "--beta2", "at least 0 and below 1");
  requireRange(options.rho.value_or(0) >= 0 && options.rho.value_or(0) < 1, "--rho", "at least 0 and below 1");
  requireRange(isSize(options.eps.value_or(0)), "--eps", "0 or more");
  requireRange(isSize(options.weight_decay), "--weight-decay", "0 or more");
  requireRange(options.clip_norm.value_or(1) > 0, "--clip-norm", "above 0");
  requireRange(options.max_weight_norm.value_or(1) > 0, "--max-weight-norm", "above 0");
  requireRange(options.momentum == 0 || options.optimizer == "sgd" || options.optimizer == "rmsprop", "--momentum",
               "used with --optimizer sgd or rmsprop");
  requireRange(!options.nesterov || options.optimizer == "sgd", "--nesterov", "used with --optimizer sgd");
  requireRange(!options.nesterov || options.momentum > 0, "--nesterov", "used with a --momentum above 0");
  requireRange(!options.max_weight_norm || options.optimizer == "lamb", "--max-weight-norm",
               "used with --optimizer lamb");
}

}  // namespace

Value placed(Value x, const std::string& as) { return apply(Op::Place, {x}, {{"as", as}}); }

Optimizer::Rule Optimizer::ruleNamed(const std::string& name) {
  const std::vector<Rule> rules = {
      {"sgd", &Optimizer::sgd, {}},
      {"adam", &Optimizer::adam, {"m", "v"}},
      {"adamw", &Optimizer::adamW, {"m", "v"}},
      {"lamb", &Optimizer::lamb, {"m", "v"}, 1e-6},
      {"adamax", &Optimizer::adamax, {"m", "u"}},
      {"adagrad", &Optimizer::adagrad, {"v"}, 1e-10},
      {"rmsprop", &Optimizer::rmsProp, {"v"}, 1e-8, 0.99},
      {"adadelta", &Optimizer::adadelta, {"v", "u"}, 1e-6, 0.9},
  };
  const auto found = std::ranges::find(rules, name, &Rule::name);
  if (found != rules.end()) return *found;
  reject("--optimizer must be sgd, adam, adamw, lamb, adamax, adagrad, rmsprop or adadelta, not \"{}\"", name);
}

Optimizer::Optimizer(const OptimizerOptions& options) : options_(options), rule_(ruleNamed(options.optimizer)) {
  checkOptions(options);
  requireRange(!options.rho || rule_.rho > 0, "--rho", "used with --optimizer rmsprop or adadelta");
}

Value Optimizer::penalisedGradient(const Parameter& parameter) const {
  if (decayOf(parameter) == 0) return parameter.gradient;
  return parameter.gradient + decayOf(parameter) * partOf(parameter, parameter.weight);
}

Value Optimizer::withMomentum(const Parameter& parameter, Value direction) const {
  if (options_.momentum == 0) return direction;
  const Value velocity = decayingSum(parameter, "velocity", options_.momentum, direction);
  return options_.nesterov ? direction + options_.momentum * velocity : velocity;
}

Value Optimizer::sgd(const Parameter& parameter, Value rate) const {
  const Value w = partOf(parameter, parameter.weight);
  return w - rate * withMomentum(parameter, penalisedGradient(parameter));
}

// The corrections are folded into scalars, because a large table's update is bound by its arithmetic.
Value Optimizer::adamDirection(const Parameter& parameter, Value gradient, Value scale) const {
  const Value m = decayingSum(parameter, "m", options_.beta1, (1 - options_.beta1) * gradient);
  const Value v = runningSquare(parameter, "v", options_.beta2, gradient);
  const Value correction = stepNumber(gradient, kDeviationCorrection);
  // PyTorch's SparseAdam adds epsilon before the correction, and its AdamW after.
  const Operand offset = parameter.timesLookedUp ? Operand(epsilon()) : epsilon() / correction;
  return m * (scale * stepNumber(gradient, kMeanCorrection) / correction) / (sqrt(v) + offset);
}

Value Optimizer::adam(const Parameter& parameter, Value rate) const {
  const Value w = partOf(parameter, parameter.weight);
  return w - adamDirection(parameter, penalisedGradient(parameter), rate);
}

Value Optimizer::adamW(const Parameter& parameter, Value rate) const {
  const Value w = partOf(parameter, parameter.weight);
  const Value direction = adamDirection(parameter, parameter.gradient, rate);
  return (decayOf(parameter) != 0 ? w * (1.0 - rate * decayOf(parameter)) : w) - direction;
}

Value Optimizer::lamb(const Parameter& parameter, Value rate) const {
  const auto norm = [&](Value x) { return sqrt(sumOfSquares(parameter, x)); };
  const Value w = partOf(parameter, parameter.weight);
  Value direction = adamDirection(parameter, parameter.gradient, fullLike(rate, 1));
  if (decayOf(parameter) != 0) direction = direction + decayOf(parameter) * w;
  direction = unlessFixed(parameter, direction, 0.0);
  if (const Value rows = parameter.listedRows) {
    // Without an epsilon, the unused end of the list holds 0 / 0.
    direction = select(reshape(less(rows, 0.0), replaced(Shape(w.rank(), 1), 0, rows.size())), 0.0, direction);
  }
  // A sparse update is measured against the rows that it changes.
  Value weightNorm = norm(parameter.timesLookedUp ? unlessFixed(parameter, w, 0.0) : w);
  if (options_.max_weight_norm) weightNorm = minimum(weightNorm, *options_.max_weight_norm);
  const Value trust = select(equal(weightNorm, 0.0) | equal(norm(direction), 0.0), 1.0, weightNorm / norm(direction));
  return w - rate * trust * direction;
}

Value Optimizer::adamax(const Parameter& parameter, Value rate) const {
  const Value g = penalisedGradient(parameter);
  const Value m = decayingSum(parameter, "m", options_.beta1, (1 - options_.beta1) * g);
  const Value u = setMoment(parameter, "u", maximum(options_.beta2 * oldMoment(parameter, "u"), abs(g) + epsilon()));
  return partOf(parameter, parameter.weight) - rate * stepNumber(g, kMeanCorrection) * m / u;
}

Value Optimizer::adagrad(const Parameter& parameter, Value rate) const {
  const Value g = penalisedGradient(parameter);
  const Value v = setMoment(parameter, "v", oldMoment(parameter, "v") + square(g));
  return partOf(parameter, parameter.weight) - rate * g / (sqrt(v) + epsilon());
}

Value Optimizer::rmsProp(const Parameter& parameter, Value rate) const {
  const Value g = penalisedGradient(parameter);
  const Value direction = withMomentum(parameter, g / (sqrt(runningSquare(parameter, "v", rho(), g)) + epsilon()));
  return partOf(parameter, parameter.weight) - rate * direction;
}

Value Optimizer::adadelta(const Parameter& parameter, Value rate) const {
  const Value g = penalisedGradient(parameter);
  const Value v = runningSquare(parameter, "v", rho(), g);
  const Value change = sqrt((oldMoment(parameter, "u") + epsilon()) / (v + epsilon())) * g;
  runningSquare(parameter, "u", rho(), change);
  return partOf(parameter, parameter.weight) - rate * change;
}

Value Optimizer::clip(std::vector<Parameter>& parameters) const {
  parameters[0].weight.graph().setOrigin("clipping");
  Value squares = sumOfSquares(parameters[0], parameters[0].gradient);
  for (size_t i = 1; i < parameters.size(); ++i) {
    squares = squares + cast(sumOfSquares(parameters[i], parameters[i].gradient), squares.dtype());
  }
  const Value factor = minimum(options_.clip_norm.value() / (sqrt(squares) + 1e-6), 1.0);
  for (Parameter& parameter : parameters)
    parameter.gradient = parameter.gradient * cast(factor, parameter.gradient.dtype());
  return sqrt(squares);
}

Value Optimizer::appendUpdates(std::vector<Parameter> parameters) const {
  Graph& graph = parameters.at(0).weight.graph();
  for (Parameter& parameter : parameters) parameter.gradient = unlessFixed(parameter, parameter.gradient, 0.0);
  const Value gradientNorm = options_.clip_norm ? clip(parameters) : Value();
  for (Parameter& given : parameters) {
    graph.setOrigin(fmt::format("the update of \"{}\"", given.name));
    const Parameter parameter = inFormOfUpdate(std::move(given));
    const size_t first = graph.updates.size();
    const Value rate = stepNumber(parameter.weight, kRate);
    const Value updated =
        (this->*rule_.newWeight)(parameter, parameter.rateFactor == 1 ? rate : rate * parameter.rateFactor);
    graph.updates.push_back({parameter.name, unlessFixed(parameter, updated, partOf(parameter, parameter.weight))});
    if (!parameter.listedRows) continue;
    // The rows go back only now, so that nothing stands between the nodes that should fuse.
    for (auto& [name, value] : std::span(graph.updates).subspan(first)) {
      value = parameter.table->put(state(graph, name, parameter.weight.type()), {parameter.listedRows, value});
    }
  }
  return gradientNorm;
}

std::vector<std::string> Optimizer::stateNames(const std::string& weight) const {
  std::vector<std::string> names;
  names.reserve(rule_.moments.size() + 1);
  for (const std::string_view kind : rule_.moments) names.push_back(stateName(kind, weight));
  if (options_.momentum != 0) names.push_back(stateName("velocity", weight));
  return names;
}

NamedTensors Optimizer::stepInputs(double rate, int64_t step) const {
  const auto correction = [&](double beta) { return options_.no_bias_correction ? 1 : 1 / (1 - std::pow(beta, step)); };
  const std::vector<double> numbers = {rate, correction(options_.beta1), std::sqrt(correction(options_.beta2))};
  NamedTensors inputs;
  for (const DType dtype : {DType::F32, DType::F64}) {
    inputs[stepInputName(dtype)] = Tensor::ofReals({dtype, {kStepNumbers}}, numbers);
  }
  return inputs;
}

}  // namespace onnxfit
