#include "train/optimizer.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "base/error.h"
#include "ir/place.h"

namespace onnxfit {
namespace {

/// The numbers that the host works out for each step, in double precision.
enum StepNumber : int64_t { kRate, kMeanCorrection, kDeviationCorrection, kChance, kStepNumbers };

std::string stepInputName(DType dtype) { return fmt::format("onnxfit::step.{}", shortNameOf(dtype)); }

Value stepNumber(Value weight, StepNumber which) {
  const Value numbers = input(weight.graph(), stepInputName(weight.dtype()), {weight.dtype(), {kStepNumbers}});
  return reshape(sliceAxis(numbers, 0, which, 1), {});
}

std::string stateName(std::string_view kind, const std::string& weight) {
  return fmt::format("onnxfit::{}/{}", kind, weight);
}

using Parameter = Optimizer::Parameter;

/// The part of the weight or of a moment that the update works on.
Value partOf(const Parameter& parameter, Value whole) {
  if (parameter.listedRows) return parameter.table->take(whole, parameter.listedRows);
  return parameter.isSharded ? placed(whole, PlaceMode::Shard) : whole;
}

/// `changing`, but `fixed` where the parameter is fixed.
Value unlessFixed(const Parameter& parameter, Value changing, Operand fixed) {
  // The weight is its own mask, which needs no State and has the weight's layout, split and shard.
  if (parameter.keepsZeros) changing = select(equal(partOf(parameter, parameter.weight), 0.0), fixed, changing);
  if (!parameter.isFixed) return changing;
  const Value rows = parameter.listedRows;
  return select(rows ? parameter.table->take(parameter.isFixed, rows) : parameter.isFixed, fixed, changing);
}

/// A coefficient, which takes the value that changes nothing while the parameter's gate is shut.
Operand gated(const Parameter& parameter, double coefficient, double neutral) {
  if (!parameter.gate) return coefficient;
  return select(parameter.gate, full(parameter.gate.graph(), {parameter.weight.dtype(), {}}, coefficient), neutral);
}

/// The part of a State that starts at zero, as the last step left it.
Value oldMoment(const Parameter& parameter, std::string_view kind) {
  const Value weight = parameter.weight;
  return cast(
      partOf(parameter, state(weight.graph(), stateName(kind, parameter.name), {parameter.momentType, weight.shape()})),
      weight.dtype());
}

/// Gives that part a new value, and returns it.
Value setMoment(const Parameter& parameter, std::string_view kind, Value value) {
  const Value kept = parameter.timesLookedUp ? unlessFixed(parameter, value, oldMoment(parameter, kind)) : value;
  value.graph().updates.push_back({stateName(kind, parameter.name), kept});
  return value;
}

Value decayingSum(const Parameter& parameter, std::string_view kind, double keep, Value term) {
  return setMoment(parameter, kind, gated(parameter, keep, 1) * oldMoment(parameter, kind) + term);
}

Value runningSquare(const Parameter& parameter, std::string_view kind, double keep, Value x) {
  return decayingSum(parameter, kind, keep, (1 - keep) * x * x);
}

/// Rounding to the nearest would freeze a moment whose change in a step is less than half its last digit.
Value asStored(Value value, DType dtype) {
  if (value.dtype() == dtype) return value;
  return cast(elementwise(Op::StochasticRound, value, stepNumber(value, kChance)), dtype);
}

/// Only an update that skips the other rows can work on a list, and a shard does not end with a row. Otherwise the
/// list is spread out, which `fuseScatters` then does a tile at a time.
bool spreadsList(const Parameter& parameter) {
  return parameter.listedRows && (!parameter.timesLookedUp || parameter.isSharded);
}

Parameter inFormOfUpdate(Parameter parameter) {
  if (parameter.listedRows && !spreadsList(parameter)) return parameter;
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

/// For the rows of a list, true in those that only fill it up. Null if the update does not work on a list.
Value unusedRows(const Parameter& parameter) {
  const Value rows = parameter.listedRows;
  return rows ? reshape(less(rows, 0.0), replaced(Shape(parameter.gradient.rank(), 1), 0, rows.size())) : Value();
}

/// Over the whole original tensor.
Value sumOfSquares(const Parameter& parameter, Value x) {
  return parameter.splitOver ? allReduce(total(square(x)), *parameter.splitOver) : total(square(x));
}

Value normOfGradients(const std::vector<Parameter>& parameters) {
  Value squares = sumOfSquares(parameters[0], parameters[0].gradient);
  for (size_t i = 1; i < parameters.size(); ++i) {
    squares = squares + cast(sumOfSquares(parameters[i], parameters[i].gradient), squares.dtype());
  }
  return sqrt(squares);
}

void checkOptions(const OptimizerOptions& options) {
  if (options.momentum != 0 && options.optimizer != "sgd" && options.optimizer != "rmsprop") {
    reject("--momentum must be used with --optimizer sgd or rmsprop");
  }
  if (options.nesterov && options.optimizer != "sgd") reject("--nesterov must be used with --optimizer sgd");
  if (options.nesterov && options.momentum == 0) reject("--nesterov must be used with a --momentum above 0");
  if (options.max_weight_norm && options.optimizer != "lamb")
    reject("--max-weight-norm must be used with --optimizer lamb");
}

}  // namespace

Optimizer::Rule Optimizer::ruleNamed(const std::string& name) {
  const std::vector<Rule> rules = {
      {"sgd", &Optimizer::sgd, {}},
      {"adam", &Optimizer::adam, {"m", "v"}},
      {"adamw", &Optimizer::adamW, {"m", "v"}},
      {"lamb", &Optimizer::lamb, {"m", "v"}, false, 1e-6},
      {"adamax", &Optimizer::adamax, {"m", "u"}, false},
      {"adagrad", &Optimizer::adagrad, {"v"}, true, 1e-10},
      {"rmsprop", &Optimizer::rmsProp, {"v"}, true, 1e-8, 0.99},
      {"adadelta", &Optimizer::adadelta, {"v", "u"}, true, 1e-6, 0.9},
  };
  const auto found = std::ranges::find(rules, name, &Rule::name);
  if (found != rules.end()) return *found;
  fail("there is no rule for the optimizer {}", name);
}

Optimizer::Optimizer(const OptimizerOptions& options) : options_(options), rule_(ruleNamed(options.optimizer)) {
  checkOptions(options);
  if (options.rho && rule_.rho == 0) reject("--rho must be used with --optimizer rmsprop or adadelta");
}

Value Optimizer::penalisedGradient(const Parameter& parameter) const {
  if (decayOf(parameter) == 0) return parameter.gradient;
  return parameter.gradient + gated(parameter, decayOf(parameter), 0) * partOf(parameter, parameter.weight);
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

Value Optimizer::decayed(const Parameter& parameter, Value rate) const {
  const Value w = partOf(parameter, parameter.weight);
  return decayOf(parameter) != 0 ? w * (1.0 - rate * decayOf(parameter)) : w;
}

Value Optimizer::adamW(const Parameter& parameter, Value rate) const {
  const Value direction = adamDirection(parameter, parameter.gradient, rate);
  return decayed(parameter, rate) - direction;
}

Value Optimizer::lamb(const Parameter& parameter, Value rate) const {
  const auto norm = [&](Value x) { return sqrt(sumOfSquares(parameter, x)); };
  const Value w = partOf(parameter, parameter.weight);
  Value direction = adamDirection(parameter, parameter.gradient, fullLike(rate, 1));
  if (decayOf(parameter) != 0) direction = direction + decayOf(parameter) * w;
  direction = unlessFixed(parameter, direction, 0.0);
  // Without an epsilon, the unused end of a list holds 0 / 0.
  if (const Value isUnused = unusedRows(parameter)) direction = select(isUnused, 0.0, direction);
  // A sparse update is measured against the rows that it changes.
  Value weightNorm = norm(parameter.timesLookedUp ? unlessFixed(parameter, w, 0.0) : w);
  if (options_.max_weight_norm) weightNorm = minimum(weightNorm, *options_.max_weight_norm);
  const Value trust = select(equal(weightNorm, 0.0) | equal(norm(direction), 0.0), 1.0, weightNorm / norm(direction));
  return w - rate * trust * direction;
}

Value Optimizer::adamax(const Parameter& parameter, Value rate) const {
  const Value g = penalisedGradient(parameter);
  const Value m = decayingSum(parameter, "m", options_.beta1, (1 - options_.beta1) * g);
  const Value faded = gated(parameter, options_.beta2, 1) * oldMoment(parameter, "u");
  const Value u = setMoment(parameter, "u", maximum(faded, abs(g) + epsilon()));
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

void Optimizer::clip(std::vector<Parameter>& parameters, Value norm) const {
  const Value factor = minimum(options_.clip_norm.value() / (norm + 1e-6), 1.0);
  for (Parameter& parameter : parameters)
    parameter.gradient = parameter.gradient * cast(factor, parameter.gradient.dtype());
}

bool Optimizer::isStable(const Parameter& parameter) const {
  constexpr double kLeastEpsilon = 1e-15;
  return epsilon() >= kLeastEpsilon && options_.momentum < 1 &&
         options_.lr * parameter.rateFactor * decayOf(parameter) <= 1;
}

Value Optimizer::markTouchedRows(const Parameter& parameter) const {
  constexpr int64_t kSmallestTable = 1 << 16;
  const Value weight = parameter.weight;
  const std::optional<Table>& table = parameter.table;
  const bool rests = rule_.rests && (decayOf(parameter) == 0 || rule_.newWeight == &Optimizer::adamW);
  if (!table || !table->isPlain() || !rests || parameter.isSharded || updatesSparsely() ||
      weight.size() < kSmallestTable)
    return {};
  const Value before = state(weight.graph(), touchedRowsOf(parameter.name), {DType::F32, {weight.dim(0)}});
  const Value rows = parameter.listedRows;
  const bool isListed = parameter.gate && rows;
  const Value after =
      isListed ? scatterAdd(before, rows, full(weight.graph(), {DType::F32, rows.shape()}, 1), 0) : fullLike(before, 1);
  weight.graph().updates.push_back({touchedRowsOf(parameter.name), after});
  return isListed ? table->alongRows(less(0.0, after)) : Value();
}

void Optimizer::appendUpdate(Parameter given, Value norm, UpdateGuard& guard) const {
  Graph& graph = given.weight.graph();
  graph.setOrigin(fmt::format("the update of \"{}\"", given.name));
  given.momentType = momentType(given.weight.dtype());
  Value rate = stepNumber(given.weight, kRate);
  if (given.rateFactor != 1) rate = rate * given.rateFactor;
  // Guarding each new value is slow. But a stable rule keeps them finite if the gradient's squares are.
  const bool readsWeight =
      rule_.newWeight == &Optimizer::lamb || (decayOf(given) != 0 && rule_.newWeight != &Optimizer::adamW);
  const bool isDense = !given.listedRows && !given.timesLookedUp && !readsWeight;
  if (isStable(given) && (spreadsList(given) || isDense)) {
    const Value limit = gradientLimit(rate);
    if (isDense && !norm) {
      given.gate = guard.proceeds() & less(0.0, limit);
      given.gradient = guard.screen(given.name, given.gradient, limit);
    } else {
      const Value size = isDense ? cast(norm, rate.dtype()) : sqrt(total(square(given.gradient)));
      given.gate = guard.gate(given.name, less(size, limit));
      given.gradient = select(given.gate, given.gradient, 0.0);
    }
    rate = select(given.gate, rate, 0.0);
  }
  const Value isTouched = markTouchedRows(given);
  const Parameter parameter = inFormOfUpdate(std::move(given));
  const size_t first = graph.updates.size();
  const Value updated = (this->*rule_.newWeight)(parameter, rate);
  graph.updates.push_back({parameter.name, unlessFixed(parameter, updated, partOf(parameter, parameter.weight))});
  const std::span<NamedValue> updates = std::span(graph.updates).subspan(first);
  const auto stateOf = [&](const NamedValue& update) {
    const DType dtype = update.name == parameter.name ? parameter.weight.dtype() : parameter.momentType;
    return state(graph, update.name, {dtype, parameter.weight.shape()});
  };
  const auto store = [&] {
    for (NamedValue& update : updates) update.value = asStored(update.value, stateOf(update).dtype());
  };
  if (parameter.gate) store();
  // The other rows would get these values anyway. To say so lets a kernel pass them by. The weight's
  // choice comes first, so that the moments' can join its fused group.
  for (auto place = updates.rbegin(); isTouched && place != updates.rend(); ++place) {
    NamedValue& update = *place;
    const bool decays = update.name == parameter.name && decayOf(parameter) != 0;
    update.value =
        select(isTouched, update.value,
               decays ? unlessFixed(parameter, decayed(parameter, rate), parameter.weight) : stateOf(update));
  }
  if (parameter.gate) return;

  Values old;
  for (const NamedValue& update : updates)
    old.push_back(cast(partOf(parameter, stateOf(update)), parameter.weight.dtype()));
  // LAMB's weight waits for norms, perhaps from other ranks, and its new moments should not take memory meanwhile.
  const size_t early = rule_.newWeight == &Optimizer::lamb ? updates.size() - 1 : 0;
  guard.protect(parameter.name, updates.first(early), std::span(old).first(early), unusedRows(parameter));
  guard.protect(parameter.name, updates.subspan(early), std::span(old).subspan(early), unusedRows(parameter));
  store();
  if (!parameter.listedRows) return;
  // The rows go back only now, so that nothing stands between the nodes that should fuse.
  for (NamedValue& update : updates) {
    update.value = parameter.table->put(stateOf(update), {parameter.listedRows, update.value});
  }
}

Value Optimizer::appendUpdates(std::vector<Parameter> parameters, UpdateGuard& guard) const {
  for (Parameter& parameter : parameters) parameter.gradient = unlessFixed(parameter, parameter.gradient, 0.0);
  parameters.at(0).weight.graph().setOrigin(options_.clip_norm ? "clipping" : "the check of the gradients");
  const Value norm = holdsGradients() ? normOfGradients(parameters) : Value();
  if (norm) guard.alsoRequire(allFinite(norm));
  if (options_.clip_norm) clip(parameters, norm);
  for (Parameter& parameter : parameters) appendUpdate(std::move(parameter), norm, guard);
  return options_.clip_norm ? norm : Value();
}

std::vector<std::string> Optimizer::stateNames(const std::string& weight) const {
  std::vector<std::string> names;
  names.reserve(rule_.moments.size() + 1);
  for (const std::string_view kind : rule_.moments) names.push_back(stateName(kind, weight));
  if (options_.momentum != 0) names.push_back(stateName("velocity", weight));
  return names;
}

NamedTensors Optimizer::stepInputs(double rate, int64_t step, float chance) const {
  const auto correction = [&](double beta) { return options_.no_bias_correction ? 1 : 1 / (1 - std::pow(beta, step)); };
  const std::vector<double> numbers = {rate, correction(options_.beta1), std::sqrt(correction(options_.beta2)), chance};
  NamedTensors inputs;
  for (const DType dtype : {DType::F32, DType::F64}) {
    inputs[stepInputName(dtype)] = Tensor::ofReals({dtype, {kStepNumbers}}, numbers);
  }
  return inputs;
}

}  // namespace onnxfit
