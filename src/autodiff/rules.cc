#include "autodiff/rules.h"

#include <numbers>

#include "base/error.h"
#include "ir/attention.h"
#include "ir/builder.h"
#include "ir/collective.h"
#include "ir/composites.h"
#include "ir/place.h"
#include "ir/plugin.h"

namespace onnxfit {
namespace {

Value powerGradient(Value base, Value exponent, Value y, bool ofBase, Value dy) {
  if (ofBase) {
    if (const auto known = uniformValue(exponent)) return *known == 0 ? Value() : dy * *known * pow(base, *known - 1);
    return select(equal(exponent, 0.0), 0.0, dy * exponent * pow(base, exponent - 1.0));
  }
  return select(equal(base, 0.0), 0.0, dy * y * log(base));
}

/// Max and Min. Against a constant bound the gradient is 0 at the bound, as ReLU's is. Tied operands share it.
Value extremumGradient(const Node& node, size_t position, Value dy) {
  const Value self = node.operands[position];
  const Value other = node.operands[1 - position];
  const auto beats = [&](Value x) { return node.op == Op::Max ? less(other, x) : less(x, other); };
  // Comparing the result, not the operand, lets the forward pass free the operand.
  if (uniformValue(other)) return select(beats(node.result()), dy, 0.0);
  return select(beats(self), dy, select(equal(self, other), 0.5 * dy, 0.0));
}

Value elementwiseGradient(const Node& node, size_t position, Value dy) {
  const Value a = node.operands.front();
  const Value b = node.operands.back();
  const Value y = node.result();
  const bool first = position == 0;
  switch (node.op) {
    case Op::Neg: return -dy;
    case Op::Abs: return dy * sign(a);
    case Op::Exp: return dy * y;
    case Op::Log: return dy / a;
    case Op::Log1p: return dy / (1.0 + a);
    case Op::Sqrt: return 0.5 * dy / y;
    case Op::Tanh: return dy * (1.0 - square(y));
    case Op::Sigmoid: return dy * (y * (1.0 - y));
    case Op::Erf: return dy * exp(-square(a)) * (2 * std::numbers::inv_sqrtpi);
    case Op::Sin: return dy * cos(a);
    case Op::Cos: return -(dy * sin(a));
    case Op::Floor:
    case Op::Round: return {};
    case Op::Add: return dy;
    case Op::Sub: return first ? dy : -dy;
    case Op::Mul: return dy * (first ? b : a);
    case Op::Div: return first ? dy / b : -(dy / b * y);
    case Op::Rem: return first ? dy : dy * apply(Op::Round, {(y - a) / b});
    case Op::Pow: return powerGradient(a, b, y, first, dy);
    case Op::Max:
    case Op::Min: return extremumGradient(node, position, dy);
    case Op::Select: return position == 1 ? select(a, dy, 0.0) : select(a, 0.0, dy);
    case Op::Cast: return cast(dy, a.dtype());
    case Op::Gelu: return apply(Op::GeluGrad, {a, dy}, node.attributes);
    default: fail("{} has no gradient", nameOf(node.op));
  }
}

Value broadcastGradient(Value x, Value dy) {
  Ints stretched;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (x.dim(axis) != dy.dim(axis)) stretched.push_back(axis);
  }
  return sum(dy, stretched);
}

Value concatGradient(const Node& node, size_t position, Value dy) {
  const int64_t axis = node.attributes.integer("axis");
  int64_t start = 0;
  for (size_t i = 0; i < position; ++i) start += node.operands[i].dim(axis);
  return sliceAxis(dy, axis, start, node.operands[position].dim(axis));
}

/// Elements that tie for the extremum share its gradient.
Value reduceExtremumGradient(Value x, Value y, const Ints& axes, Value dy) {
  const Value wins = cast(equal(x, y), x.dtype());
  return wins * (dy / sum(wins, axes));
}

/// The product of the other elements, without dividing by zero.
Value productGradient(Value x, const Ints& axes, Value dy) {
  const Value isZero = cast(equal(x, 0.0), x.dtype());
  const Value nonZero = x + isZero;
  const Value otherZeros = sum(isZero, axes) - isZero;
  return select(equal(otherZeros, 0.0), dy * reduce(Op::ReduceProd, nonZero, axes) / nonZero, 0.0);
}

/// The gradient of a Scatter that keeps the last update: an element that a later update replaces gets none.
Value overwriteGradient(const Node& node, size_t position, Value dy) {
  const int64_t axis = node.attributes.integer("axis");
  const Value indices = node.operands[1];
  if (position == 0) return scatter(dy, indices, fullLike(node.operands[2], 0), axis, "last");
  const Value turn = reshape(iota(dy.graph(), {indices.size()}, 0), indices.shape());
  const Value lastTurn = scatter(full(dy.graph(), {DType::I64, {dy.dim(axis)}}, 0), indices, turn, 0, "last");
  const Value stays = equal(gather(lastTurn, indices, 0), turn);
  return select(reshape(stays, joined(indices.shape(), Shape(dy.rank() - axis - 1, 1))), gather(dy, indices, axis),
                0.0);
}

/// Applies the reductions' gradient rules to each element of the base and the updates that land on it.
Value scatterGradient(const Node& node, size_t position, Value dy) {
  const std::string& combine = node.attributes.text("combine");
  if (combine == "last") return overwriteGradient(node, position, dy);
  const int64_t axis = node.attributes.integer("axis");
  const Value base = node.operands[0];
  const Value indices = node.operands[1];
  const Value updates = node.operands[2];
  const auto atOperand = [&](Value perResult) { return position == 0 ? perResult : gather(perResult, indices, axis); };
  const auto matches = [&](Value x, Operand other) { return cast(equal(x, other), x.dtype()); };
  if (combine != "mul") {
    const Value baseWins = matches(base, node.result());
    const Value updateWins = matches(updates, gather(node.result(), indices, axis));
    return (position == 0 ? baseWins : updateWins) * atOperand(dy / scatterAdd(baseWins, indices, updateWins, axis));
  }
  const auto nonZero = [&](Value x) { return x + matches(x, 0.0); };
  const Value self = node.operands[position];
  const Value zeros = scatterAdd(matches(base, 0.0), indices, matches(updates, 0.0), axis);
  const Value product = scatter(nonZero(base), indices, nonZero(updates), axis, "mul");
  return select(equal(atOperand(zeros), matches(self, 0.0)), atOperand(dy * product) / nonZero(self), 0.0);
}

/// The three convolutions are the partial derivatives of one trilinear form, so each one's gradients are the others.
Value convolutionGradient(const Node& node, size_t position, Value dResult) {
  const Value a = node.operands[0];
  const Value b = node.operands[1];
  const auto make = [&](Op op, Value left, Value right) {
    return apply(op, {left, right}, node.attributes, {node.operands[position].type()});
  };
  switch (node.op) {
    case Op::Conv: return position == 0 ? make(Op::ConvInputGrad, dResult, b) : make(Op::ConvWeightGrad, a, dResult);
    case Op::ConvInputGrad: return position == 0 ? make(Op::Conv, dResult, b) : make(Op::ConvWeightGrad, dResult, a);
    default: return position == 0 ? make(Op::ConvInputGrad, b, dResult) : make(Op::Conv, a, dResult);
  }
}

Value batchNormGradient(const Node& node, size_t position, Value dy) {
  const Value x = node.operands[0];
  const Ints axes = batchNormAxes(x);
  const Value dBias = sum(dy, axes);
  if (position == 2) return dBias;
  const Value centred = x - node.result(1);
  const Value inverseDeviation = 1.0 / sqrt(node.result(2) + node.attributes.real("epsilon"));
  const Value dScale = sum(dy * centred, axes) * inverseDeviation;
  if (position == 1) return dScale;
  const auto count = static_cast<double>(elementCount(permuted(x.shape(), axes)));
  return (dy - dBias / count - centred * (dScale * inverseDeviation / count)) * (node.operands[1] * inverseDeviation);
}

Value crossEntropyGradient(const Node& node, Value dLosses, Value dLogSumExp) {
  const Value logits = node.operands[0];
  const Value logSumExp = node.result(1);
  const Value byLosses =
      dLosses ? apply(Op::CrossEntropyGrad, {logits, node.operands[1], logSumExp, dLosses}) : Value();
  if (!dLogSumExp) return byLosses;
  const Value byLogSumExp = exp(logits - logSumExp) * dLogSumExp;
  return byLosses ? byLosses + byLogSumExp : byLogSumExp;
}

Value compositeGradient(const Node& node, size_t position, Value dy) {
  const Values& in = node.operands;
  switch (node.op) {
    case Op::Softmax: return apply(Op::SoftmaxGrad, {node.result(), dy});
    case Op::LayerNorm:
      return node.graph->add(Op::LayerNormGrad, {in[0], in[1], node.result(1), node.result(2), dy}).result(position);
    case Op::GatherAlong:
      return reshape(scatterAdd(fullLike(flat(in[0]), 0), flatPositions(in[0], in[1]), dy, 0), in[0].shape());
    case Op::Dequantise:
      return position == 1 ? dy * dequantised(in[0], fullLike(dy, 1), in[2], node.attributes) : -(dy * in[1]);
    case Op::BatchNorm: return batchNormGradient(node, position, dy);
    case Op::Attention:
    case Op::PackedAttention: {
      const bool isPacked = node.op == Op::PackedAttention;
      if (isPacked && position > 2) fail("packed attention's bias has no gradient");
      Values operands = in;
      operands.insert(operands.begin() + 3, {node.result(0), node.result(1), node.result(2), dy});
      const Node& backward =
          node.graph->add(isPacked ? Op::PackedAttentionGrad : Op::AttentionGrad, operands, node.attributes);
      return position == 3 ? attentionScoreGradient(backward) : backward.result(position);
    }
    default: fail("{} has no gradient", nameOf(node.op));
  }
}

/// A {refusal} attribute says why the value has no gradient at all.
Value straightThroughGradient(const Node& node, size_t position, Value dy) {
  if (node.attributes.has("refusal")) {
    reject("{}: {}, so freeze the weights before this node", node.origin, node.attributes.text("refusal"));
  }
  return position == 1 ? dy : Value();
}

/// Assumes a loss that is summed over the replicas. Each tensor gets its own collective, for the merge pass to join.
Value collectiveGradient(const Node& node, Value x, Value dy) {
  if (!dy) return {};
  const auto [op, grouping, reduction] = Collective::of(node);
  if (op == Op::AllGather) {
    const Attributes attributes = Collective{Op::ReduceScatter, grouping}.attributes();
    return reshape(apply(Op::ReduceScatter, {dy}, attributes, {{x.dtype(), {x.size()}}}), x.shape());
  }
  if (op == Op::ReduceScatter && reduction == Reduction::Add) {
    return apply(Op::AllGather, {dy}, Collective{Op::AllGather, grouping}.attributes(), {x.type()});
  }
  if (op == Op::AllReduce && (reduction == Reduction::Add || reduction == Reduction::Mean)) {
    return apply(op, {dy}, Collective{op, grouping, reduction}.attributes());
  }
  reject("{}: {} with the operator \"{}\" has no gradient. Only {} one, so freeze the weights before this node",
         node.origin, nameOf(op), nameOf(reduction), op == Op::AllReduce ? "\"add\" and \"mean\" have" : "\"add\" has");
}

}  // namespace

Value operandGradient(const Node& node, size_t position, const Values& dResults) {
  if (isCollective(node.op)) return collectiveGradient(node, node.operands[position], dResults[position]);
  if (node.op == Op::Custom) return pluginGradients(node, dResults)[position];
  if (node.op == Op::CrossEntropy) return crossEntropyGradient(node, dResults[0], dResults[1]);
  for (size_t i = 1; i < dResults.size(); ++i) {
    if (dResults[i]) reject("{}: the loss depends on its statistics, which have no gradient", node.origin);
  }
  const Value dy = dResults[0];
  if (isElementwise(node.op)) return elementwiseGradient(node, position, dy);
  const Values& in = node.operands;
  const Value x = in[0];
  const Attributes& attributes = node.attributes;
  switch (node.op) {
    case Op::StraightThrough: return straightThroughGradient(node, position, dy);
    case Op::Place: return staged(dy, attributes.integer("to"), attributes.integer("from"));
    case Op::Copy:
    case Op::Reshape: return reshape(dy, x.shape());
    case Op::Transpose: return transpose(dy, inversePermutation(attributes.ints("order")));
    case Op::Broadcast: return broadcastGradient(x, dy);
    case Op::Slice: return pad(dy, attributes.ints("start"), attributes.ints("step"), x.shape());
    case Op::Pad: return slice(dy, attributes.ints("start"), attributes.ints("step"), x.shape());
    case Op::Concat: return concatGradient(node, position, dy);
    case Op::Gather: return apply(Op::ScatterAdd, {fullLike(x, 0), in[1], dy}, attributes);
    case Op::ScatterAdd: return position == 0 ? dy : apply(Op::Gather, {dy, in[1]}, attributes);
    case Op::Scatter: return scatterGradient(node, position, dy);
    case Op::ReduceSum: return broadcast(dy, x.shape());
    case Op::ReduceMax:
    case Op::ReduceMin: return reduceExtremumGradient(x, node.result(), attributes.ints("axes"), dy);
    case Op::ReduceProd: return productGradient(x, attributes.ints("axes"), dy);
    case Op::CumSum: {
      const int64_t axis = attributes.integer("axis");
      return reverse(cumSum(reverse(dy, axis), axis), axis);
    }
    case Op::MatMul: return position == 0 ? matmul(dy, transposeMatrix(in[1])) : matmul(transposeMatrix(x), dy);
    case Op::Conv:
    case Op::ConvInputGrad:
    case Op::ConvWeightGrad: return convolutionGradient(node, position, dy);
    case Op::Ctc: return -(unsqueeze(dy, 2) * node.result(1));
    case Op::MaxPool: return apply(Op::MaxPoolGrad, {dy, node.result(1)}, attributes, {x.type()});
    case Op::SumPool: return apply(Op::SumPoolGrad, {dy}, attributes, {x.type()});
    default: return compositeGradient(node, position, dy);
  }
}

}  // namespace onnxfit
