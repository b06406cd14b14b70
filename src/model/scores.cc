#include "model/scores.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/random.h"
#include "ir/builder.h"
#include "ir/composites.h"
#include "ir/window.h"
#include "parallel/placement.h"
#include "reference/cost.h"
#include "reference/oracle.h"

namespace onnxfit {
namespace {

/// Keeps a logarithm and its gradient finite.
constexpr double kTiny = 1e-30;

/// Probabilities, in terms of the values that they were made from. Both have their shape.
struct Behind {
  Value logits;                  ///< For a cross-entropy.
  Value logOdds;                 ///< For a binary one.
  std::optional<Split> classes;  ///< The axis on which they add up to 1, if any.
  std::string origin;
};

Split wholeAxis(Value x, int64_t axis) { return Split::balanced(x.dim(axis), 1).along(axis); }
Value logSigmoid(Value x) { return -softplus(-x); }
Behind fromLogOdds(Value z, Value y) { return {z, z, {}, y.node().origin}; }

/// Of each class against all others. For the likeliest, 1 - p would lose its digits, so the others are added up
/// instead.
Value logOddsOfSoftmax(Value z, int64_t axis) {
  const Value shifted = z - reduce(Op::ReduceMax, z, {axis});
  const Value isLikeliest = equal(iota(z.graph(), z.shape(), axis), argMax(z, axis));
  const Value weights = exp(shifted);
  const Value others =
      select(isLikeliest, sum(select(isLikeliest, 0.0, weights), {axis}), sum(weights, {axis}) - weights);
  return shifted - log(maximum(others, kTiny));
}

Behind fromSoftmax(Value z, int64_t axis, Value y) {
  return {z, logOddsOfSoftmax(z, axis), wholeAxis(z, axis), y.node().origin};
}

bool isNear(Value x, double number) {
  constexpr double kEpsilon = 1e-3;
  const std::optional<double> known = uniformValue(x);
  return known && std::abs(*known - number) <= kEpsilon;
}

/// `x`, if `y` is 1 + x.
Value withoutOne(Value y) {
  if (y.op() != Op::Add) return {};
  return uniformValue(y.operand(0)) == 1 ? y.operand(1) : uniformValue(y.operand(1)) == 1 ? y.operand(0) : Value();
}

/// Softmax and sigmoid in pieces.
std::optional<Behind> matchQuotient(Value top, Value bottom, Value y) {
  if (const Value power = withoutOne(bottom); power && power.op() == Op::Exp) {
    if (top == power) return fromLogOdds(power.operand(0), y);
    if (uniformValue(top) == 1) return fromLogOdds(-power.operand(0), y);
  }
  const Value total = storageOf(bottom);
  if (top.op() != Op::Exp || total.op() != Op::ReduceSum || total.operand(0) != top) return std::nullopt;
  const Ints& axes = total.node().attributes.ints("axes");
  return axes.size() == 1 ? std::optional(fromSoftmax(top.operand(0), axes[0], y)) : std::nullopt;
}

std::optional<Behind> findBehind(Value y, int depth = 0);

/// `y` only moves the elements of its first operand.
std::optional<Behind> behindMove(Value y, int depth) {
  std::optional<Behind> behind = findBehind(y.operand(0), depth);
  if (!behind) return std::nullopt;
  const auto move = [&](Value x) {
    Values operands = y.node().operands;
    operands[0] = x;
    return y.graph().addLike(y.node(), operands).result();
  };
  if (behind->classes && y.op() != Op::Cast) {
    const std::optional<Strategy> strategy = splitStrategy(y.node(), Side::Operand, 0, *behind->classes);
    const bool isKept = strategy && strategy->results[0].isSplit() && strategy->results[0].parts.unitLength() == 1;
    behind->classes = isKept ? std::optional(strategy->results[0].parts) : std::nullopt;
  }
  return Behind{move(behind->logits), move(behind->logOdds), behind->classes, behind->origin};
}

std::optional<Behind> behindConcat(Value y, int depth) {
  const int64_t axis = y.node().attributes.integer("axis");
  Values logs;
  Values logOdds;
  std::optional<Behind> part;
  for (const Value operand : y.node().operands) {
    if (!(part = findBehind(operand, depth))) return std::nullopt;
    logOdds.push_back(part->logOdds);
    logs.push_back(logSigmoid(part->logOdds));
  }
  // Side by side, as in [1 - p, p], the parts are the classes.
  const bool keepsClasses = part->classes && part->classes->axis != axis;
  const bool isPair =
      y.dim(axis) == 2 && std::ranges::any_of(y.node().operands, [](Value x) { return storageOf(x).op() == Op::Sub; });
  return Behind{concat(logs, axis), concat(logOdds, axis),
                keepsClasses ? part->classes
                : isPair     ? std::optional(wholeAxis(y, axis))
                             : std::nullopt,
                part->origin};
}

std::optional<Behind> behindElementwise(Value y, int depth) {
  const Value a = y.operand(0);
  const Value b = y.node().operands.back();
  switch (y.op()) {
    case Op::Sigmoid: return fromLogOdds(a, y);
    case Op::Cast: return isFloat(a.dtype()) ? behindMove(y, depth) : std::nullopt;
    case Op::Div: return uniformValue(b) == 1 ? findBehind(a, depth) : matchQuotient(a, b, y);
    case Op::Mul:
      if (storageOf(b).op() == Op::Div && uniformValue(storageOf(b).operand(0)) == 1)
        return matchQuotient(a, storageOf(b).operand(1), y);
      return uniformValue(b) == 1 ? findBehind(a, depth) : uniformValue(a) == 1 ? findBehind(b, depth) : std::nullopt;
    // What keeps a probability from 0 or 1 is there for a logarithm that the logits make needless.
    case Op::Add:
    case Op::Max: return isNear(b, 0) ? findBehind(a, depth) : isNear(a, 0) ? findBehind(b, depth) : std::nullopt;
    case Op::Min: return isNear(b, 1) ? findBehind(a, depth) : isNear(a, 1) ? findBehind(b, depth) : std::nullopt;
    case Op::Sub: {
      const std::optional<Behind> opposite = uniformValue(a) == 1 ? findBehind(b, depth) : std::nullopt;
      return opposite ? std::optional(fromLogOdds(-opposite->logOdds, b)) : std::nullopt;
    }
    case Op::Select: {
      const std::optional<Behind> ifTrue = findBehind(y.operand(1), depth);
      // A branch that is not taken gets zeros.
      constexpr double kImpossible = -100;
      if (ifTrue && uniformValue(b) == 0)
        return Behind{select(a, ifTrue->logits, kImpossible), select(a, ifTrue->logOdds, kImpossible), ifTrue->classes,
                      ifTrue->origin};
      const std::optional<Behind> ifFalse = ifTrue ? findBehind(b, depth) : std::nullopt;
      if (!ifTrue || !ifFalse) return std::nullopt;
      return Behind{select(a, ifTrue->logits, ifFalse->logits), select(a, ifTrue->logOdds, ifFalse->logOdds),
                    ifTrue->classes, ifTrue->origin};
    }
    default: return std::nullopt;
  }
}

std::optional<Behind> findBehind(Value y, int depth) {
  constexpr int kDeepest = 24;
  if (++depth > kDeepest || y.size() == 0) return std::nullopt;
  if (y.op() == Op::Softmax) return fromSoftmax(y.operand(0), y.rank() - 1, y);
  if (isView(y.op()) || y.op() == Op::Copy || y.op() == Op::Gather) return behindMove(y, depth);
  if (isRounding(y)) return findBehind(y.operand(1).op() == Op::Select ? y.operand(1).operand(1) : y.operand(1), depth);
  if (y.op() == Op::Concat) return behindConcat(y, depth);
  return isElementwise(y.op()) ? behindElementwise(y, depth) : std::nullopt;
}

/// Which values depend on an Input, and which on a weight.
struct Sources {
  explicit Sources(const Graph& graph) : hasData(graph.nodes().size()), hasWeights(graph.nodes().size()) {
    for (const Node* node : graph.nodes()) {
      hasData[node->id] =
          node->op == Op::Input || std::ranges::any_of(node->operands, [&](Value x) { return hasData[x.node().id]; });
      hasWeights[node->id] = node->op == Op::State ||
                             std::ranges::any_of(node->operands, [&](Value x) { return hasWeights[x.node().id]; });
    }
  }
  bool isData(Value x) const { return hasData[x.node().id]; }
  bool isWeight(Value x) const { return hasWeights[x.node().id] && !isData(x); }
  /// Whether a node applies a weight to data.
  bool isLayer(const Node& node) const {
    return isData(node.result()) && std::ranges::any_of(node.operands, [&](Value x) { return isWeight(x); });
  }

  std::vector<bool> hasData;
  std::vector<bool> hasWeights;
};

/// Whether a layer made this axis, as opposed to passing it on.
bool isChannelAxis(Value x, int64_t axis, const Sources& sources) {
  for (Split split = wholeAxis(x, axis); !isLeaf(x.op());) {
    const Node& node = x.node();
    if (node.op == Op::Conv || node.op == Op::ConvInputGrad) return split.axis == 1;
    const std::optional<Strategy> strategy = splitStrategy(node, Side::Result, x.index(), split);
    if (!strategy) {
      // Such as a norm, a slice or a resize along the axis.
      if (node.op == Op::Reshape || node.operands[0].rank() != x.rank() || node.operands[0].size() == 0) return false;
      x = node.operands[0];
      split = wholeAxis(x, split.axis);
      continue;
    }
    const auto follows = [&](size_t i) { return strategy->operands[i].isSplit() && sources.isData(node.operands[i]); };
    size_t next = 0;
    while (next < node.operands.size() && !follows(next)) ++next;
    if (next == node.operands.size()) return sources.isLayer(node) && (node.op == Op::MatMul || node.op == Op::Gather);
    split = strategy->operands[next].parts;
    x = node.operands[next];
  }
  return false;
}

/// A large product of data with data, as in attention over a fixed length, would take the oracle minutes.
bool isTooCostlyToProbe(const Node& node) {
  constexpr double kMostOperations = 1 << 26;
  if (node.op != Op::MatMul && node.op != Op::Attention && node.op != Op::Scan && !isConvolution(node.op)) return false;
  reference::Cost cost;
  cost.add(node);
  return cost.operations > kMostOperations;
}

/// What the nodes behind the last layers make of random values. None if they cannot confine them, or cannot run so.
std::optional<Tensor> probeTail(Value y, const Sources& sources, int64_t draw) {
  const double spread = draw % 2 == 0 ? 3 : 30;
  const auto isDrawn = [&](const Node& node) { return sources.isLayer(node) || isTooCostlyToProbe(node); };
  std::map<int, const Node*> tail;
  for (Values pending = {y}; !pending.empty();) {
    const Node& node = pending.back().node();
    pending.pop_back();
    if (tail.emplace(node.id, &node).second && !isDrawn(node)) std::ranges::copy(node.operands, back_inserter(pending));
  }
  const auto has = [&](std::initializer_list<Op> ops) {
    return std::ranges::any_of(tail, [&](const auto& entry) { return std::ranges::count(ops, entry.second->op) > 0; });
  };
  if (has({Op::State}) || !has({Op::Exp, Op::Sigmoid, Op::Softmax, Op::Tanh, Op::Erf, Op::Min, Op::Select, Op::Div}))
    return std::nullopt;
  std::map<int, reference::Tensors> values;
  try {
    for (const auto& [id, node] : tail) {
      reference::Tensors operands;
      if (node->op != Op::Input && !isDrawn(*node)) {
        for (const Value operand : node->operands) operands.push_back(values.at(operand.node().id).at(operand.index()));
        values[id] = reference::evaluate(*node, operands);
        continue;
      }
      const RandomStream random = RandomStream(draw).fork(id);
      for (const TensorType& type : node->types) {
        Tensor& value = values[id].emplace_back(type);
        for (int64_t i = 0; i < value.size(); ++i)
          value.setReal(i, isFloat(type.dtype) ? spread * (2 * random.uniform(i) - 1) : 1);
      }
    }
  } catch (const Error&) {
    return std::nullopt;
  }
  return values.at(y.node().id).at(y.index());
}

bool sumsToOne(const Tensor& x, int64_t axis) {
  Graph graph;
  const std::vector<double> sums = reference::Evaluator({})(sum(constant(graph, x), {axis})).reals();
  return x.shape()[axis] > 1 && std::ranges::all_of(sums, [](double total) { return std::abs(total - 1) < 1e-3; });
}

std::optional<Scores> interpretByProbe(Value y, const Sources& sources) {
  constexpr int64_t kFewestValues = 64;
  constexpr double kSlack = 1e-5;
  Scores scores{Meaning::Probabilities, {}, "whatever its last layers give, it lies in [0, 1]"};
  bool arePositive = true;
  bool areLogs = true;
  std::optional<Tensor> first;
  // A small output needs several draws to show its range.
  for (int64_t draw = 0; draw < 2 + kFewestValues / y.size(); ++draw) {
    const std::optional<Tensor> values = probeTail(y, sources, draw);
    if (!values || !values->allFinite()) return std::nullopt;
    if (!first) first = values;
    const auto [low, high] = std::ranges::minmax(values->reals());
    arePositive &= low >= -kSlack && high <= 1 + kSlack;
    areLogs &= high <= kSlack;
    if (!arePositive && !areLogs) return std::nullopt;
  }
  if (arePositive && areLogs) return std::nullopt;
  if (areLogs) {
    scores = {Meaning::LogProbabilities, {}, "whatever its last layers give, it is not above 0"};
    for (int64_t i = 0; i < first->size(); ++i) first->setReal(i, std::exp(first->real(i)));
  }
  for (int64_t axis = y.rank() - 1; axis >= 0 && !scores.classAxis; --axis) {
    if (sumsToOne(*first, axis)) scores.classAxis = axis;
  }
  if (scores.classAxis && !areLogs)
    scores = {Meaning::Distribution, scores.classAxis, scores.reason + " and adds up to 1"};
  return scores;
}

}  // namespace

std::string_view nameOf(Meaning meaning) {
  constexpr std::array kNames = {"features",          "logits",  "probabilities", "independent probabilities",
                                 "log-probabilities", "decision"};
  return kNames.at(static_cast<size_t>(meaning));
}

Scores interpret(Value y) {
  if (!isFloat(y.dtype())) return {Meaning::Decision, {}, "it holds no floats"};
  if (y.size() == 0) return {};
  const Sources sources(y.graph());
  Scores scores;
  if (const std::optional<Behind> behind = findBehind(y)) {
    scores = {behind->classes ? Meaning::Distribution : Meaning::Probabilities, {}, "it comes from " + behind->origin};
    if (behind->classes) scores.classAxis = behind->classes->axis;
  } else if (const std::optional<Scores> probed = interpretByProbe(y, sources)) {
    scores = *probed;
  }
  for (int64_t axis = y.rank() - 1; axis >= 0 && !scores.classAxis; --axis) {
    if (y.dim(axis) > 1 && isChannelAxis(y, axis, sources)) scores.classAxis = axis;
  }
  return scores;
}

Value logitsOf(Value y, Meaning meaning) {
  if (!isProbability(meaning) || meaning == Meaning::LogProbabilities) return y;
  if (const std::optional<Behind> behind = findBehind(y)) return behind->logits;
  return y.op() == Op::Exp ? y.operand(0) : log(maximum(y, kTiny));
}

Value logOddsOf(Value y, Meaning meaning) {
  if (!isProbability(meaning)) return y;
  const bool areLogs = meaning == Meaning::LogProbabilities;
  if (const std::optional<Behind> behind = findBehind(areLogs && y.op() == Op::Log ? y.operand(0) : y))
    return behind->logOdds;
  // Nearer to 1 than this, a float32 has no digits left.
  constexpr double kLeastRest = 1e-7;
  return (areLogs ? y : log(maximum(y, kTiny))) - log(maximum(1.0 - (areLogs ? exp(y) : y), kLeastRest));
}

}  // namespace onnxfit
