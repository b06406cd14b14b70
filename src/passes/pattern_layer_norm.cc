#include "ir/builder.h"
#include "ir/composites.h"
#include "passes/patterns.h"

namespace onnxfit {
namespace {

Value unbroadcast(Value x) { return x.op() == Op::Broadcast ? x.operand(0) : x; }

/// The x of a mean over x's last axis.
Value averagedOverRows(Value mean) {
  if (mean.op() != Op::Div || mean.operand(0).op() != Op::ReduceSum) return {};
  const Value x = mean.operand(0).operand(0);
  const bool matches = mean.operand(0).node().attributes.ints("axes") == Ints{x.rank() - 1} &&
                       uniformValue(mean.operand(1)) == static_cast<double>(x.dim(-1));
  return matches && isFloat(x.dtype()) ? x : Value();
}

/// (x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon)
Value matchNormalisation(Value y) {
  if (y.op() != Op::Div || y.operand(0).op() != Op::Sub) return {};
  const Value centred = y.operand(0);
  const Value x = centred.operand(0);
  const Value deviation = unbroadcast(y.operand(1));
  if (averagedOverRows(unbroadcast(centred.operand(1))) != x || deviation.op() != Op::Sqrt) return {};
  return eitherOrder(deviation.operand(0), Op::Add, [&](Value variance, Value term) {
    const Value squares = averagedOverRows(variance);
    const std::optional<double> epsilon = uniformValue(term);
    if (!epsilon || !squares || squares.op() != Op::Mul || squares.node().operands != Values{centred, centred}) {
      return Value();
    }
    const TensorType scalar{x.dtype(), {}};
    return layerNorm(x, full(x.graph(), scalar, 1), full(x.graph(), scalar, 0), x.rank() - 1, *epsilon);
  });
}

/// Moves a scale or bias that is the same for every row into a norm that has none yet.
Value absorb(Op op, Value normalised, Value other) {
  const Value norm = normalised.op() == Op::Reshape ? normalised.operand(0) : normalised;
  const Value row = unbroadcast(other);
  if (norm.op() != Op::LayerNorm || norm.index() != 0 || row.rank() == 0) return {};
  if (row.dim(-1) != norm.dim(1) || row.size() != norm.dim(1)) return {};
  Values operands = norm.node().operands;
  if (uniformValue(operands[2]) != 0 || (op == Op::Mul && uniformValue(operands[1]) != 1)) return {};
  operands[op == Op::Mul ? 1 : 2] = reshape(row, {1, row.size()});
  return reshape(apply(Op::LayerNorm, operands, norm.node().attributes), normalised.shape());
}

}  // namespace

Value matchLayerNorm(Value y) {
  if (y.op() != Op::Mul && y.op() != Op::Add) return matchNormalisation(y);
  return eitherOrder(y, y.op(), [&](Value a, Value b) { return absorb(y.op(), a, b); });
}

}  // namespace onnxfit
