#include "train/optimizer.h"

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

/// Declares a State that starts at zero, and returns the new value of its part, `keep * old + addend`.
Value decayingSum(const Parameter& parameter, std::string_view kind, double keep, Value addend) {
  Graph& graph = addend.graph();
  const std::string name = stateName(kind, parameter.name);
  const Value old = partOf(parameter, state(graph, name, parameter.weight.type()));
  const Value sum = keep * old + addend;
  graph.updates.push_back({name, parameter.timesLookedUp ? unlessFixed(parameter, sum, old) : sum});
  return sum;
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
  requireRange(isSize(options.eps.value_or(0)), "--eps", "0 or more");
  requireRange(isSize(options.weight_decay), "--weight-decay", "0 or more");
  requireRange(options.clip_norm.value_or(1) > 0, "--clip-norm", "above 0");
  requireRange(options.max_weight_norm.value_or(1) > 0, "--max-weight-norm", "above 0");
  requireRange(options.momentum == 0 || options.optimizer == "sgd", "--momentum", "used with --optimizer sgd");
  requireRange(!options.nesterov || options.momentum > 0, "--nesterov", "used with a --momentum above 0");
  requireRange(!options.max_weight_norm || options.optimizer == "lamb", "--max-weight-norm",
               "used with --optimizer lamb");
}

}  // namespace

Value placed(Value x, const std::string& as) { return apply(Op::Place, {x}, {{"as", as}}); }

Optimizer::Optimizer(const OptimizerOptions& options) : options_(options) {
  if (options.optimizer == "sgd") newWeight_ = &Optimizer::sgd;
  if (options.optimizer == "adamw") newWeight_ = &Optimizer::adamW;
  if (options.optimizer == "lamb") newWeight_ = &Optimizer::lamb;
  if (newWeight_ == nullptr) reject("--optimizer must be sgd, adamw or lamb, not \"{}\"", options.optimizer);
  checkOptions(options);
}

Value Optimizer::sgd(const Parameter& parameter, Value rate) const {
  const Value w = partOf(parameter, parameter.weight);
  Value gradient = parameter.gradient;
  if (decayOf(parameter) != 0) gradient = gradient + decayOf(parameter) * w;
  if (options_.momentum != 0) {
    const Value velocity = decayingSum(parameter, "velocity", options_.momentum, gradient);
    gradient = options_.nesterov ? gradient + options_.momentum * velocity : velocity;
  }
  return w - rate * gradient;
}

// The corrections are folded into scalars, because a large table's update is bound by its arithmetic.
Value Optimizer::adamDirection(const Parameter& parameter, Value scale) const {
  const Value g = parameter.gradient;
  const Value m = decayingSum(parameter, "m", options_.beta1, (1 - options_.beta1) * g);
  const Value v = decayingSum(parameter, "v", options_.beta2, (1 - options_.beta2) * g * g);
  const Value correction = stepNumber(g, kDeviationCorrection);
  // PyTorch's SparseAdam adds epsilon before the correction, and its AdamW after.
  const Operand offset = parameter.timesLookedUp ? Operand(epsilon()) : epsilon() / correction;
  return m * (scale * stepNumber(g, kMeanCorrection) / correction) / (sqrt(v) + offset);
}

Value Optimizer::adamW(const Parameter& parameter, Value rate) const {
  const Value w = partOf(parameter, parameter.weight);
  return (decayOf(parameter) != 0 ? w * (1.0 - rate * decayOf(parameter)) : w) - adamDirection(parameter, rate);
}

Value Optimizer::lamb(const Parameter& parameter, Value rate) const {
  const auto norm = [&](Value x) { return sqrt(sumOfSquares(parameter, x)); };
  const Value w = partOf(parameter, parameter.weight);
  Value direction = adamDirection(parameter, fullLike(rate, 1));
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
    const Value updated = (this->*newWeight_)(parameter, stepNumber(parameter.weight, kRate));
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
  if (options_.optimizer != "sgd") return {stateName("m", weight), stateName("v", weight)};
  return options_.momentum != 0 ? std::vector{stateName("velocity", weight)} : std::vector<std::string>();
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
