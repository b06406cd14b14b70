#include "model/reach.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "ir/attention.h"
#include "ir/builder.h"
#include "ir/loop.h"
#include "ir/plugin.h"
#include "ir/window.h"

namespace onnxfit {
namespace {

// Besides positions, an element can be one of these. A mask hides a score by making it -inf, and softmax then makes it
// 0.
constexpr double kNone = -1;
constexpr double kZero = -2;
constexpr double kMinusInfinity = -3;

constexpr int64_t kLargestKnown = 1 << 24;

Value plain(Value x) { return maximum(x, kNone); }

/// Makes these axes as long as in `shape`.
Value expand(Value x, const Shape& shape, const Ints& axes) {
  Shape wanted = x.shape();
  for (const int64_t axis : axes) wanted[axis] = shape[axis];
  return broadcast(x, wanted);
}

/// Only the runs of axes that the reshape joins or parts, and on which `x` varies, are spelt out.
Value reshapeCompact(Value x, const Shape& from, const Shape& to) {
  Shape full = x.shape();
  Shape result(to.size(), 1);
  for (size_t i = 0, j = 0; i < from.size() && j < to.size();) {
    const size_t firstFrom = i;
    const size_t firstTo = j;
    for (int64_t a = from[i++], b = to[j++]; a != b;) a < b ? a *= from.at(i++) : b *= to.at(j++);
    if (elementCount(x.shape(), firstFrom, i) == 1) continue;
    std::copy(from.begin() + firstFrom, from.begin() + i, full.begin() + firstFrom);
    std::copy(to.begin() + firstTo, to.begin() + j, result.begin() + firstTo);
  }
  return reshape(broadcast(x, full), result);
}

Value sliceCompact(const Node& node, Value x) {
  Ints start = node.attributes.ints("start");
  Shape shape = node.types[0].shape;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (x.dim(axis) == 1) std::tie(start[axis], shape[axis]) = std::pair(0, 1);
  }
  return slice(x, start, node.attributes.ints("step"), shape);
}

Value padCompact(const Node& node, Value x) {
  const Shape& before = node.operands[0].shape();
  Shape shape = x.shape();
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (before[axis] == node.types[0].shape[axis]) continue;
    x = expand(x, before, {axis});
    shape[axis] = node.types[0].shape[axis];
  }
  return pad(x - kZero, node.attributes.ints("start"), node.attributes.ints("step"), shape) + kZero;
}

Value concatCompact(const Node& node, Values parts) {
  const int64_t axis = node.attributes.integer("axis");
  Shape shape(parts[0].rank(), 1);
  for (const Value part : parts) shape = broadcastShapes(shape, replaced(part.shape(), axis, 1));
  for (size_t i = 0; i < parts.size(); ++i)
    parts[i] = broadcast(parts[i], replaced(shape, axis, node.operands[i].dim(axis)));
  return concat(parts, axis);
}

Value runningMax(Value x, int64_t axis) {
  const Value pairs = unsqueeze(x, axis);
  const Shape shape = replaced(pairs.shape(), axis, x.dim(axis));
  const Value isEarlier = lessEqual(iota(x.graph(), shape, axis + 1), iota(x.graph(), shape, axis));
  return squeeze(reduce(Op::ReduceMax, select(isEarlier, pairs, kNone), {axis + 1}), axis + 1);
}

bool isUniformAlong(const Tensor& x, int64_t axis) {
  const int64_t inner = elementCount(x.shape(), axis + 1, x.rank());
  const auto* elements = reinterpret_cast<const float*>(x.data());
  for (int64_t outer = 0; outer < x.size(); outer += x.shape()[axis] * inner) {
    if (!std::equal(elements + outer + inner, elements + outer + x.shape()[axis] * inner, elements + outer))
      return false;
  }
  return true;
}

}  // namespace

Reach::Reach(const Graph& graph, const std::map<std::string, int64_t>& sources, Question question,
             const std::optional<NamedTensors>& masks)
    : question_(question),
      seesValues_(masks.has_value()),
      values_([known = masks.value_or(NamedTensors())](const Node& leaf) {
        return known.at(leaf.attributes.text("name"));
      }),
      reach_(graph.nodes().size()),
      isKnown_(graph.nodes().size()) {
  for (const Node* node : graph.nodes()) {
    const auto isKnown = [&](Value operand) { return isKnown_[operand.node().id]; };
    const std::string name = node->op == Op::Input ? node->attributes.text("name") : "";
    isKnown_[node->id] = isLeaf(node->op) ? node->op == Op::Constant || (masks && masks->contains(name))
                                          : !isCollective(node->op) && std::ranges::all_of(node->operands, isKnown);
    if (isKnown_[node->id] || node->types[0].size() == 0) continue;
    if (sources.contains(name)) {
      const int64_t axis = sources.at(name);
      const Value positions = cast(iota(scratch_, node->types[0].shape, axis), DType::F32);
      reach_[node->id] = store(positions_(question == Question::Earliest ? reverse(positions, axis) : positions));
      continue;
    }
    visit(*node);
  }
}

Reach::Reach(const Graph& body, const std::vector<Tensor>& inputs, Question question)
    : question_(question),
      seesValues_(false),
      values_(nullptr),
      reach_(body.nodes().size()),
      isKnown_(body.nodes().size()) {
  for (const Node* node : body.nodes()) {
    if (node->op == Op::Input) reach_[node->id] = store(inputs[Scan::positionOf(*node)]);
    if (node->types[0].size() > 0) visit(*node);
  }
}

void Reach::visit(const Node& node) {
  const bool mayHide = seesValues_ && isElementwise(node.op) &&
                       std::ranges::any_of(node.operands, [&](Value x) { return isKnown_[x.node().id]; });
  if (!mayHide && std::ranges::none_of(node.operands, [&](Value x) { return bool(reach_[x.node().id]); })) return;
  if (node.op == Op::Scan) return followLoop(node);
  const Value found = follow(node);
  const Value stored = found.op() == Op::Constant ? found : store(positions_(found));
  if (uniformValue(stored) != kNone) reach_[node.id] = stored;
}

// A result reaches no further than it would if all turns read what any does, nor further than its own turn and the
// earlier ones have read.
void Reach::followLoop(const Node& node) {
  constexpr int kMostRounds = 8;
  const Scan scan(node);
  Values inputs;
  Value read = full(scratch_, {DType::F32, {1}}, kNone);
  for (const Value operand : node.operands) {
    const bool isScanned = scan.isScanned(inputs.size());
    const Value x = plain(at(operand));
    inputs.push_back(isScanned ? squeeze(mix(x, {0}), 0) : x);
    read = maximum(read, flat(mix(x, range(isScanned ? 1 : 0, x.rank()))));
  }
  std::vector<double> bounds = positions_(read).reals();
  const auto later = [](double a, double b) { return std::max(a, b); };
  if (question_ != Question::Aligned && scan.carried > 0) {
    if (scan.isReversed) std::partial_sum(bounds.rbegin(), bounds.rend(), bounds.rbegin(), later);
    if (!scan.isReversed) std::partial_sum(bounds.begin(), bounds.end(), bounds.begin(), later);
  }
  Values outputs;
  for (int round = 0, changes = 1; changes > 0; ++round) {
    std::vector<Tensor> given;
    for (const Value x : inputs) given.push_back(positions_(x));
    Reach turn(scan.body, given, question_);
    outputs.clear();
    for (const Value output : scan.body.roots()) outputs.push_back(store(turn.of(output)));
    isExact_ &= turn.isExact_ && round < kMostRounds;
    changes = 0;
    for (size_t i = 0; i < scan.carried; ++i) {
      const Value next = round < kMostRounds
                             ? maximum(inputs[i], outputs[i])
                             : fullLike(mix(inputs[i], range(0, inputs[i].rank())), std::ranges::max(bounds));
      const Value before = store(given[i]);
      inputs[i] = store(positions_(next));
      changes += inputs[i] != before ? 1 : 0;
    }
  }
  const Value byTurn = store(Tensor::ofReals({DType::F32, {std::ssize(bounds)}}, bounds));
  for (size_t i = 0; i < outputs.size(); ++i) {
    Value x = outputs[i];
    if (i >= scan.carried) {
      const Value bound = reshape(byTurn, joined({byTurn.size()}, Shape(x.rank(), 1)));
      x = unsqueeze(x, 0);
      if (bound.size() > 1) x = question_ == Question::Aligned ? select(less(x, 0.0), x, bound) : minimum(x, bound);
    }
    reach_[node.id] = ofLoops_[node.result(i).id()] = store(positions_(x));
  }
}

Tensor Reach::of(Value value) { return positions_(plain(at(value))); }

Value Reach::store(const Tensor& positions) {
  Tensor compact = positions;
  for (int64_t axis = compact.rank() - 1; axis >= 0; --axis) {
    if (compact.shape()[axis] > 1 && isUniformAlong(compact, axis))
      compact = compact.strided(replaced(compact.shape(), axis, 1), rowMajorStrides(compact.shape()));
  }
  return constant(scratch_, compact);
}

std::optional<Tensor> Reach::knownValue(Value value) {
  if (!isKnown_[value.node().id] || value.size() == 0 || value.size() > kLargestKnown) return std::nullopt;
  try {
    return values_(value);
  } catch (const UserError&) {
    return std::nullopt;
  }
}

Value Reach::at(Value value, bool isNegated) {
  // Lower scores than this vanish in a softmax.
  constexpr double kHidden = -1000;
  if (const Value found = ofLoops_.contains(value.id()) ? ofLoops_[value.id()] : reach_[value.node().id]) {
    if (found.rank() == value.rank()) return isNegated ? plain(found) : found;
  }
  while (value.op() == Op::Broadcast) value = value.operand(0);
  const std::optional<Tensor> known = seesValues_ ? knownValue(value) : std::nullopt;
  if (!known) return constant(scratch_, Tensor::ofReals({DType::F32, Shape(value.rank(), 1)}, {kNone}));
  Tensor kinds({DType::F32, known->shape()});
  for (int64_t i = 0; i < kinds.size(); ++i) {
    const double x = isNegated ? -known->real(i) : known->real(i);
    kinds.setReal(i, x == 0 ? kZero : x <= kHidden ? kMinusInfinity : kNone);
  }
  return store(kinds);
}

Value Reach::mix(Value positions, const Ints& axes) const {
  return reduce(question_ == Question::Aligned ? Op::ReduceMin : Op::ReduceMax, plain(positions), axes);
}

/// For an operation that we cannot follow, but on `keptAxes` of its first operand.
Value Reach::mixAll(const Node& node, const Values& operands, const Ints& keptAxes) {
  Value result = full(scratch_, {DType::F32, Shape(node.types[0].rank(), 1)}, kNone);
  for (size_t i = 0; i < operands.size(); ++i) {
    Ints axes = range(0, operands[i].rank());
    if (i == 0) std::erase_if(axes, [&](int64_t axis) { return contains(keptAxes, axis); });
    const Value mixed = mix(operands[i], axes);
    isExact_ &= mixed.size() == operands[i].size();
    result = maximum(result, i == 0 && !keptAxes.empty() ? mixed : reshape(mixed, {}));
  }
  return result;
}

Value Reach::elementwise(const Node& node, const Values& in) {
  const auto is = [](Value x, double kind) { return equal(x, kind); };
  Value latest = plain(in[0]);
  for (const Value operand : in) latest = maximum(latest, operand);
  if (!seesValues_) return latest;
  switch (node.op) {
    case Op::Add: return select(is(minimum(in[0], in[1]), kMinusInfinity), kMinusInfinity, latest);
    case Op::Sub:
      return select(is(minimum(in[0], at(node.operands[1], /*isNegated=*/true)), kMinusInfinity), kMinusInfinity,
                    latest);
    case Op::Mul:
      return select(is(in[0], kZero) | is(in[1], kZero), kZero,
                    select(is(latest, kNone), minimum(in[0], in[1]), latest));
    case Op::Div: return select(less(in[0], kNone), in[0], latest);
    case Op::Max: return select(is(maximum(in[0], in[1]), kMinusInfinity), kMinusInfinity, latest);
    case Op::Exp: return select(is(in[0], kMinusInfinity), kZero, latest);
    case Op::Cast: return in[0];
    case Op::Select: break;
    default: return latest;
  }
  Value condition = node.operands[0];
  while (condition.op() == Op::Broadcast) condition = condition.operand(0);
  if (const std::optional<Tensor> known = knownValue(condition))
    return select(constant(scratch_, *known), in[1], in[2]);
  // A choice between scores and a constant only guards a softmax against rows in which all is hidden.
  const Value other = uniformValue(node.operands[1]) ? in[2] : uniformValue(node.operands[2]) ? in[1] : latest;
  return select(less(other, kNone), other, latest);
}

Value Reach::product(Value a, Value b) {
  const int64_t rows = a.rank() - 2;
  const Value left = unsqueeze(a, rows + 2);
  const Value right = unsqueeze(b, rows);
  const bool hasZeros = seesValues_ && std::ranges::any_of(Values{a, b}, [&](Value x) {
                          return positions_(reduce(Op::ReduceMin, x, range(0, x.rank()))).real(0) < kNone;
                        });
  if (!hasZeros || elementCount(broadcastShapes(left.shape(), right.shape())) > 4 * kLargestKnown)
    return maximum(mix(a, {rows + 1}), mix(b, {rows}));
  return squeeze(mix(select(equal(left, kZero) | equal(right, kZero), kNone, maximum(left, right)), {rows + 1}),
                 rows + 1);
}

Value Reach::softmax(Value scores) const {
  return select(equal(scores, kMinusInfinity), kZero, mix(scores, {scores.rank() - 1}));
}

Value Reach::attention(const Values& in) {
  const Value bias = in[firstAttentionTerm(Op::Attention)];
  // The keys and values may have fewer heads than the queries.
  const Value scores = maximum(product(in[0], transposeMatrix(mix(in[1], {1}))), bias);
  return product(softmax(select(equal(bias, kMinusInfinity), kMinusInfinity, scores)), mix(in[2], {1}));
}

Value Reach::lookup(const Node& node, const Values& in) {
  const int64_t axis = node.attributes.integer("axis");
  const std::optional<Tensor> known = knownValue(node.operands[1]);
  if (node.op != Op::Gather) {
    if (!known || node.types[0].size() > kLargestKnown / 16) return mixAll(node, in, {});
    return scatter(broadcast(plain(in[0]), node.types[0].shape), constant(scratch_, *known),
                   broadcast(plain(in[2]), node.operands[2].shape()), axis, "max");
  }
  // An index outside the table gives 0.
  if (known && in[0].dim(axis) > 1) return gather(in[0] - kZero, constant(scratch_, *known), axis) + kZero;
  isExact_ &= in[0].dim(axis) == 1;
  const Value rows = mix(in[0], {axis});
  const Shape before = sublist(rows.shape(), 0, axis);
  const Shape after = sublist(rows.shape(), axis + 1, rows.rank());
  return maximum(reshape(rows, joined(joined(before, Shape(in[1].rank(), 1)), after)),
                 reshape(in[1], joined(in[1].shape(), Shape(after.size(), 1))));
}

Value Reach::window(const Node& node, const Values& in) {
  if (in.size() > 1 && reach_[node.operands[1].node().id]) return mixAll(node, in, {});
  const Value x = node.op == Op::Conv ? mix(in[0], {1}) : plain(in[0]);
  if (elementCount(x.shape(), 2, x.rank()) == 1) return x;
  const SlidingWindow sliding(node);
  const Shape shape = joined(sublist(x.shape(), 0, 2), sublist(sliding.outputShape, 2, x.rank()));
  const Attributes geometry = {{"window", sliding.window},
                               {"strides", sliding.strides},
                               {"dilations", sliding.dilations},
                               {"padding", sliding.padding}};
  return plain(scratch_
                   .add(Op::MaxPool, {expand(x, sliding.inputShape, range(2, x.rank()))}, geometry,
                        {{DType::F32, shape}, {DType::I32, shape}})
                   .result());
}

Value Reach::follow(const Node& node) {
  Values in;
  for (const Value operand : node.operands) in.push_back(at(operand));
  if (isElementwise(node.op)) return elementwise(node, in);
  const auto axis = [&] { return node.attributes.integer("axis"); };
  switch (node.op) {
    case Op::Broadcast:
    case Op::Copy:
    case Op::CheckIndex: return in[0];
    // A dynamic range depends on every position, but tells nothing of any.
    case Op::StraightThrough: return in[isRounding(node.result()) ? 1 : 0];
    case Op::Dequantise: return maximum(mix(in[0], {in[0].rank() - 1}), maximum(in[1], in[2]));
    case Op::Reshape: return reshapeCompact(in[0], node.operands[0].shape(), node.types[0].shape);
    case Op::Transpose: return transpose(in[0], node.attributes.ints("order"));
    case Op::Slice: return sliceCompact(node, in[0]);
    case Op::Pad: return padCompact(node, in[0]);
    case Op::Concat: return concatCompact(node, in);
    case Op::Gather:
    case Op::Scatter:
    case Op::ScatterAdd: return lookup(node, in);
    case Op::ReduceSum:
    case Op::ReduceMax:
    case Op::ReduceMin:
    case Op::ReduceProd: return mix(in[0], node.attributes.ints("axes"));
    case Op::ArgMax:
    case Op::ArgSort: return mix(in[0], {axis()});
    case Op::CumSum: return runningMax(plain(in[0]), axis());
    case Op::MatMul: return product(in[0], in[1]);
    case Op::Conv:
    case Op::MaxPool:
    case Op::SumPool: return window(node, in);
    case Op::ConvInputGrad: return mixAll(node, in, {0});
    case Op::Custom: {
      const auto hasRankOfFirst = [&](const TensorType& type) { return type.rank() == in[0].rank(); };
      in[0] = plain(in[0]);
      return mixAll(node, in, std::ranges::all_of(node.types, hasRankOfFirst) ? independentAxesOf(node) : Ints());
    }
    case Op::GatherAlong: isExact_ &= in[0].dim(-1) == 1; return maximum(mix(in[0], {in[0].rank() - 1}), in[1]);
    case Op::Softmax: return softmax(in[0]);
    case Op::Attention: return attention(in);
    case Op::LayerNorm:
    case Op::CrossEntropy: return maximum(mix(in[0], {1}), mix(in[1], {1}));
    default: return mixAll(node, in, {});
  }
}

}  // namespace onnxfit
