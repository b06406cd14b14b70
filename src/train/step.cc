#include "train/step.h"

#include <algorithm>

#include "autodiff/gradients.h"
#include "base/error.h"
#include "ir/place.h"

namespace onnxfit {
namespace {

constexpr const char* kGradientPrefix = "onnxfit::gradient/";
constexpr const char* kRowIndexPrefix = "onnxfit::gradient_rows/";
constexpr const char* kOutputPrefix = "onnxfit::total/";
constexpr const char* kLookupsPrefix = "onnxfit::total/lookups/";
constexpr const char* kFaultPrefix = "onnxfit::fault/";

Value outputNamed(const Graph& graph, std::string_view name) {
  return std::ranges::find(graph.outputs, name, &NamedValue::name)->value;
}

/// `term` plus what the earlier micro-batches left, which the last one clears.
Value accumulated(const std::string& name, Value term, StepPhase phase, bool isSharded = false) {
  if (phase == StepPhase::Whole) return term;
  Graph& graph = term.graph();
  const Value old = state(graph, name, term.type());
  const Value sum = isSharded ? placed(old, PlaceMode::Shard) + placed(term, PlaceMode::Shard) : old + term;
  graph.updates.push_back({name, phase == StepPhase::Accumulate ? sum : fullLike(sum, 0)});
  return sum;
}

/// The same for a table's gradient as a list of rows. Only the indices need clearing.
RowList accumulated(Graph& graph, const TrainedWeight& weight, const Table& table, int64_t capacity, StepPhase phase) {
  if (phase == StepPhase::Whole) return table.coalesce(capacity);
  // States start at zero, so this one counts the rows from 1.
  const Value numbers = state(graph, kRowIndexPrefix + weight.name, {DType::I64, {capacity}});
  const Value rows = state(graph, kGradientPrefix + weight.name, table.rowsType(capacity));
  const RowList sum = table.coalesce(capacity, RowList{numbers - 1.0, rows});
  const bool continues = phase == StepPhase::Accumulate;
  graph.updates.push_back({kRowIndexPrefix + weight.name, continues ? sum.indices + 1.0 : fullLike(numbers, 0)});
  if (continues) graph.updates.push_back({kGradientPrefix + weight.name, sum.rows});
  return sum;
}

/// Batch-norm statistics would otherwise drift apart.
void averageUpdatesOverReplicas(Graph& graph) {
  for (NamedValue& update : graph.updates) {
    const Value replicas = placed(full(graph, {update.value.dtype(), {}}, 1), PlaceMode::PartialSum);
    update.value = placed(update.value, PlaceMode::PartialSum) / replicas;
  }
}

Values statesOf(Graph& graph, const std::vector<TrainedWeight>& weights) {
  std::map<std::string, TensorType> declared;
  for (const Node* node : graph.nodes()) {
    if (node->op == Op::State) declared[node->attributes.text("name")] = node->types[0];
  }
  Values values;
  for (const TrainedWeight& weight : weights) {
    values.push_back(state(graph, weight.name, declared.try_emplace(weight.name, weight.type).first->second));
  }
  return values;
}

/// The gradient alone does not show this. In a batch of one, a tensor that is added to activations before a Gather has
/// a table's gradient too.
bool isOnlyLookedUp(Value weight, const std::vector<std::vector<const Node*>>& users) {
  return std::ranges::all_of(users[weight.id()], [&](const Node* user) {
    return user != nullptr && (isView(user->op) ? isOnlyLookedUp(user->result(), users) : user->op == Op::Gather);
  });
}

/// A weight's gradient, which is null if the loss does not depend on it.
struct WeightGradient {
  Value weight;
  Value gradient;
  std::optional<Table> table;
};

std::vector<WeightGradient> gradientsOf(Value loss, const std::vector<TrainedWeight>& weights) {
  const Values values = statesOf(loss.graph(), weights);
  const std::vector<std::vector<const Node*>> users = findUsers(loss.graph());
  std::vector<WeightGradient> all;
  for (Value gradient : gradients(loss, values)) {
    const Value weight = values[all.size()];
    const bool canBeTable = gradient && isOnlyLookedUp(weight, users);
    all.push_back({weight, gradient, canBeTable ? Table::withGradient(gradient) : std::nullopt});
  }
  return all;
}

/// Adds the weight's gradient up over micro-batches and replicas: as a list of rows if that costs less, or else whole.
Optimizer::Parameter summedGradient(const TrainedWeight& weight, const WeightGradient& own, StepPhase phase,
                                    LossScope scope, bool updatesSparsely) {
  Graph& graph = own.weight.graph();
  Optimizer::Parameter parameter{.name = weight.name,
                                 .weight = own.weight,
                                 .decays = weight.decays,
                                 .rateFactor = weight.rateFactor,
                                 .isFixed = weight.isFixed.size() > 0 ? constant(graph, weight.isFixed) : Value(),
                                 .keepsZeros = weight.keepsZeros,
                                 .isSharded = weight.shardsUpdate,
                                 .splitOver = weight.splitOver,
                                 .table = own.table};
  const std::optional<Table>& table = parameter.table;
  const auto placedAs = [&](Value x, PlaceMode mode) { return scope == LossScope::OneDevice ? x : placed(x, mode); };
  const auto partialSum = [&](Value x) {
    return scope == LossScope::OneReplica ? placed(x, PlaceMode::PartialSum) : x;
  };

  // Replicas with graphs of their own need not agree on a list's length.
  const bool canList = table && scope != LossScope::OneReplica;
  const int64_t capacity = phase != StepPhase::Whole ? weight.accumulatedRows
                           : canList                 ? table->capacityFor(table->lookupCount())
                                                     : 0;
  if (capacity > 0) {
    if (!canList) fail("\"{}\" is a table in only some micro-batches", weight.name);
    const RowList list = accumulated(graph, weight, *table, capacity, phase);
    parameter.listedRows = list.indices;
    parameter.gradient = placedAs(list.rows, PlaceMode::Whole);
    if (updatesSparsely) parameter.timesLookedUp = table->timesListed(list.indices);
    return parameter;
  }
  const Value sum =
      accumulated(kGradientPrefix + weight.name, partialSum(own.gradient), phase, weight.shardsAccumulator);
  parameter.gradient = placedAs(sum, weight.shardsUpdate ? PlaceMode::Shard : PlaceMode::Whole);
  if (table && updatesSparsely) {
    parameter.timesLookedUp = accumulated(kLookupsPrefix + weight.name, partialSum(table->timesLookedUp()), phase);
  }
  return parameter;
}

/// By stage. A State lives on the stage of the weight that it is named after.
std::map<int64_t, std::string> faultRecordNames(const std::vector<TrainedWeight>& weights) {
  std::map<int64_t, std::string> names;
  for (const TrainedWeight& weight : weights) names.try_emplace(weight.stage, kFaultPrefix + weight.name);
  return names;
}

void recordFaults(Graph& graph, const std::vector<TrainedWeight>& weights, const UpdateGuard& guard, LossScope scope) {
  for (const auto& [stage, name] : faultRecordNames(weights)) {
    Value record = full(graph, {DType::F32, {}}, 0);
    for (size_t i = 0; i < weights.size(); ++i) {
      const Value faults = weights[i].stage == stage ? guard.faultsOf(weights[i].name) : Value();
      if (!faults) continue;
      const Value own = scope == LossScope::OneDevice ? faults : placed(faults, PlaceMode::Local);
      record = select(less(0.0, own), static_cast<double>(i + 1), record);
    }
    graph.updates.push_back({name, record});
  }
}

Value isSoundSoFar(const Graph& graph, size_t statistics, bool isUrgent) {
  const Value lossSum = outputNamed(graph, kLossSumOutput);
  Value isSound = allFinite(isUrgent ? placed(lossSum, PlaceMode::Gate) : lossSum);
  for (size_t i = 0; i < statistics; ++i) isSound = isSound & allFinite(graph.updates[i].value);
  return isSound;
}

}  // namespace

void appendTrainingStep(Graph& graph, StepPhase phase, const std::vector<TrainedWeight>& weights,
                        const Optimizer& optimizer, LossScope scope) {
  graph.setOrigin("the loss");
  const Value lossSum = outputNamed(graph, kLossSumOutput);
  const size_t statistics = graph.updates.size();
  if (scope == LossScope::OneReplica) {
    sumOutputsOverReplicas(graph);
    averageUpdatesOverReplicas(graph);
  }
  for (auto& [name, value] : graph.outputs) value = accumulated(kOutputPrefix + name, value, phase);
  // The partitioner takes the first root for the end of the forward pass.
  if (phase == StepPhase::Accumulate) {
    std::rotate(graph.updates.begin(), graph.updates.end() - std::ssize(graph.outputs), graph.updates.end());
  }
  // A batch in which no label counts has a gradient of zero.
  const Value count = outputNamed(graph, kCountOutput);
  const Value share = select(equal(count, 0.0), 0.0, 1.0 / count);
  std::optional<UpdateGuard> guard;
  if (phase != StepPhase::Accumulate) {
    guard.emplace(isSoundSoFar(graph, statistics, scope != LossScope::OneDevice && !optimizer.holdsGradients()));
  }

  const std::vector<WeightGradient> all = gradientsOf(phase == StepPhase::Whole ? lossSum * share : lossSum, weights);

  std::vector<Optimizer::Parameter> parameters;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!all[i].gradient) continue;
    graph.setOrigin(fmt::format("the gradient of \"{}\"", weights[i].name));
    parameters.push_back(summedGradient(weights[i], all[i], phase, scope, optimizer.updatesSparsely()));
    Value& gradient = parameters.back().gradient;
    if (phase != StepPhase::Whole) gradient = gradient * cast(share, gradient.dtype());
  }
  if (parameters.empty()) {
    reject(
        "the loss depends on no weight that trains. `onnxfit inspect` shows what would train and why, and --train "
        "overrides it.");
  }
  if (!guard) return graph.outputs.clear();
  if (const Value norm = optimizer.appendUpdates(std::move(parameters), *guard))
    graph.outputs.push_back({kGradientNormOutput, norm});

  graph.setOrigin("the check of the step");
  for (auto& [name, value] : std::span(graph.updates).first(statistics)) {
    value = select(guard->proceeds(), value, state(graph, name, value.type()));
  }
  if (optimizer.skipsNonFinite()) graph.outputs.push_back({kSkippedOutput, logicalNot(guard->proceeds())});
  recordFaults(graph, weights, *guard, scope);
}

std::map<std::string, StateKind> statesOfStep(const std::string& weight, const Optimizer& optimizer) {
  using enum StateKind;
  const std::string total = kOutputPrefix;
  if (weight.empty()) return {{total + kLossSumOutput, Total}, {total + kCountOutput, Total}};
  std::map<std::string, StateKind> states = {{kGradientPrefix + weight, Gradient},
                                             {kRowIndexPrefix + weight, GradientRows},
                                             {kLookupsPrefix + weight, Total},
                                             {Optimizer::touchedRowsOf(weight), TouchedRows},
                                             {kFaultPrefix + weight, FaultRecord}};
  for (const std::string& name : optimizer.stateNames(weight)) states[name] = Moment;
  return states;
}

void planAccumulatedRows(Graph& graph, int64_t microBatches, std::vector<TrainedWeight>& weights) {
  const std::vector<WeightGradient> all = gradientsOf(outputNamed(graph, kLossSumOutput), weights);
  for (size_t i = 0; i < weights.size(); ++i) {
    const std::optional<Table>& table = all[i].table;
    if (table && !weights[i].shardsAccumulator) {
      weights[i].accumulatedRows = table->capacityFor(microBatches * table->lookupCount());
    }
  }
}

void sumOutputsOverReplicas(Graph& graph) {
  for (NamedValue& output : graph.outputs) output.value = placed(output.value, PlaceMode::PartialSum);
}

}  // namespace onnxfit
