#include "rows/hiding.h"

#include <algorithm>

#include "ir/builder.h"

namespace onnxfit {
namespace {

constexpr int kDeepest = 12;

Value withoutRepeats(Value x) { return x.op() == Op::Broadcast ? x.operand(0) : x; }

}  // namespace

std::optional<RowsRead> Hiding::rowsReadBy(const Node& node) const {
  if (node.op == Op::Slice) return sliced(node);
  if (node.op == Op::Gather) return lookedUp(node);
  const bool isProduct = node.op == Op::Mul || node.op == Op::And;
  for (size_t side = 0; side < 2 && (isProduct || node.op == Op::Select); ++side) {
    std::optional<RowsRead> read = isProduct ? underMask(node, side, node.operands[1 - side], /*readsZeros=*/false)
                                             : underMask(node, 1 + side, node.operands[0], side == 1);
    if (!read) continue;
    read->isZeroElsewhere = isProduct || uniformValue(node.operands[2 - side]) == 0;
    // Where both choices are activations, neither is hidden from what they share.
    if (isProduct || !dependence_.isActivation(node.operands[2 - side])) return read;
  }
  return std::nullopt;
}

std::optional<RowsRead> Hiding::underMask(const Node& node, size_t operand, Value mask, bool readsZeros) const {
  if (!dependence_.isActivation(node.operands[operand]) || !dependence_.isKnownAhead(mask) ||
      !dependence_.needsInputs(mask))
    return std::nullopt;
  mask = withoutRepeats(mask);
  Ints varying = range(0, mask.rank());
  std::erase_if(varying, [&](int64_t axis) { return mask.dim(axis) == 1; });
  if (std::ssize(varying) != (sequences_ == 1 ? 1 : 2)) return std::nullopt;
  const bool isTimeMajor = sequences_ > 1 && mask.dim(varying[0]) != sequences_;
  if (isTimeMajor) std::ranges::reverse(varying);
  if (sequences_ > 1 && mask.dim(varying[0]) != sequences_) return std::nullopt;

  const Shape& shape = node.types[0].shape;
  const RowAxes axes = {sequences_ > 1 ? Digit::ofAxis(shape, varying[0]) : Digit(),
                        Digit::ofAxis(shape, varying.back())};
  const Value isSet = mask.dtype() == DType::Bool ? mask : logicalNot(equal(mask, 0.0));
  const Value flags = readsZeros ? logicalNot(isSet) : isSet;
  return RowsRead{
      operand, axes,
      isTimeMajor ? transposeMatrix(reshape(flags, {axes.position.size, sequences_})) : reshape(flags, axes.grid())};
}

std::optional<RowAxes> Hiding::withSequences(const Shape& shape, int64_t positionAxis) const {
  if (positionAxis + 1 == std::ssize(shape) || shape[positionAxis] < 2) return std::nullopt;
  if (sequences_ == 1) return RowAxes{{}, Digit::ofAxis(shape, positionAxis)};
  for (int64_t axis = 0; axis + 1 < std::ssize(shape); ++axis) {
    if (axis != positionAxis && shape[axis] == sequences_)
      return RowAxes{Digit::ofAxis(shape, axis), Digit::ofAxis(shape, positionAxis)};
  }
  return std::nullopt;
}

std::optional<RowsRead> Hiding::sliced(const Node& slice) const {
  const Shape& whole = slice.operands[0].shape();
  const Shape& part = slice.types[0].shape;
  const int64_t axis = std::ranges::mismatch(whole, part).in1 - whole.begin();
  if (!dependence_.isActivation(slice.operands[0]) || axis == std::ssize(whole) || slice.types[0].size() == 0 ||
      2 * part[axis] > whole[axis])
    return std::nullopt;
  const std::optional<RowAxes> axes = withSequences(whole, axis);
  if (!axes) return std::nullopt;
  Tensor isTaken({DType::Bool, {1, whole[axis]}});
  for (int64_t i = 0; i < part[axis]; ++i)
    isTaken.setInteger(slice.attributes.ints("start")[axis] + i * slice.attributes.ints("step")[axis], 1);
  return RowsRead{0, *axes, broadcast(constant(*slice.graph, isTaken), axes->grid())};
}

std::optional<RowsRead> Hiding::lookedUp(const Node& lookup) const {
  const Value data = lookup.operands[0];
  const Value indices = lookup.operands[1];
  const int64_t axis = lookup.attributes.integer("axis");
  if (!dependence_.isActivation(data) || !dependence_.isKnownAhead(indices) || data.size() == 0) return std::nullopt;
  std::optional<RowAxes> axes = withSequences(data.shape(), axis);
  // To take each sequence's last token, exporters look it up among the rows of all.
  const int64_t length = data.dim(axis) / sequences_;
  if (!axes && axis == 0 && data.rank() > 1 && data.dim(0) % sequences_ == 0 && length > 1) {
    const int64_t width = data.size() / data.dim(0);
    axes = {Digit::of(length * width, sequences_), Digit::of(width, length)};
  }
  if (!axes) return std::nullopt;
  Graph& graph = data.graph();
  const Value times = scatterAdd(full(graph, {DType::F32, {data.dim(axis)}}, 0), indices,
                                 full(graph, {DType::F32, indices.shape()}, 1), 0);
  const Shape shape = {times.size() / axes->position.size, axes->position.size};
  return RowsRead{0, *axes, broadcast(reshape(less(0.0, times), shape), axes->grid())};
}

Value Hiding::maskIn(Value scores, int depth) const {
  if (uniformValue(scores) == 0 || !isFloat(scores.dtype()) || depth > kDeepest) return {};
  const Node& node = scores.node();
  const auto inOperand = [&](size_t position) { return maskIn(node.operands[position], depth + 1); };
  if (node.op == Op::Broadcast) return inOperand(0);
  if (node.op == Op::Add) {
    const Value a = inOperand(0);
    const Value b = inOperand(1);
    return a && b ? a + b : a ? a : b;
  }
  if (dependence_.isKnownAhead(scores)) return scores;

  if (isView(node.op) || node.op == Op::Cast) {
    const Value inner = inOperand(0);
    if (!inner || node.op == Op::Cast) return inner ? cast(inner, scores.dtype()) : inner;
    return apply(node.op, {broadcast(inner, node.operands[0].shape())}, node.attributes, node.types);
  }
  if (node.op == Op::Select && dependence_.isKnownAhead(node.operands[0])) {
    const Value ifTrue = inOperand(1);
    const Value ifFalse = inOperand(2);
    if (!ifTrue && !ifFalse) return {};
    return select(withoutRepeats(node.operands[0]), ifTrue ? Operand(ifTrue) : 0.0, ifFalse ? Operand(ifFalse) : 0.0);
  }
  // Some models clip their masked scores at the lowest float.
  const bool isClip = node.op == Op::Max && uniformValue(node.operands[1]).value_or(0) < 1e6 * kMostHidden;
  if (isClip) return inOperand(0);
  const bool isScaling = (node.op == Op::Mul || node.op == Op::Div) && uniformValue(node.operands[1]).value_or(0) > 0;
  const Value inner = isScaling ? inOperand(0) : Value();
  return inner ? elementwise(node.op, inner, uniformValue(node.operands[1]).value_or(1)) : Value();
}

const Node* softmaxBehind(Value weights, int depth) {
  if (weights.op() == Op::Softmax) return &weights.node();
  if (depth > kDeepest || isLeaf(weights.op())) return nullptr;
  const Values& in = weights.node().operands;
  const auto behind = [&](size_t position) { return softmaxBehind(in[position], depth + 1); };
  switch (weights.op()) {
    case Op::Cast: return behind(0);
    case Op::Reshape:
      return in[0].rank() > 2 && in[0].dim(-1) == weights.dim(-1) && in[0].dim(-2) == weights.dim(-2) ? behind(0)
                                                                                                      : nullptr;
    case Op::Mul: return behind(uniformValue(in[0]) ? 1 : 0);
    case Op::Select: return uniformValue(in[2]) == 0 ? behind(1) : uniformValue(in[1]) == 0 ? behind(2) : nullptr;
    default: return nullptr;
  }
}

}  // namespace onnxfit
