#include <cmath>
#include <limits>

#include "ir/builder.h"
#include "passes/patterns.h"

namespace onnxfit {
namespace {

/// `x` without its constant factors, even beneath views. Multiplies `scale` by those factors.
Value withoutScale(Value x, double& scale) {
  if (isView(x.op())) {
    const Value inner = withoutScale(x.operand(0), scale);
    return apply(x.op(), {inner}, x.node().attributes, {x.type()});
  }
  if (x.op() != Op::Mul && x.op() != Op::Div) return x;
  for (const size_t position : {1, 0}) {
    const std::optional<double> factor = uniformValue(x.operand(position));
    if (!factor || !std::isnormal(*factor) || (x.op() == Op::Div && position == 0)) continue;
    scale *= x.op() == Op::Mul ? *factor : 1 / *factor;
    return withoutScale(x.operand(1 - position), scale);
  }
  return x;
}

/// select(shown, scale * product, 0) + bias
struct Scores {
  Value product;
  double scale = 1;
  Value bias;
  Value shown;
};

/// Whether `x` only merges or splits the axes before its matrices, as exporters do around a product of rank 3.
bool regroupsMatrices(Value x) {
  return x.op() == Op::Reshape && x.rank() > 2 && x.operand(0).rank() > 2 && x.operand(0).dim(-1) == x.dim(-1) &&
         x.operand(0).dim(-2) == x.dim(-2);
}

Scores parseScores(Value y, int depth) {
  constexpr double kMasked = -std::numeric_limits<double>::infinity();
  Scores scores;
  if (const Value bare = withoutScale(y, scores.scale); bare.op() == Op::MatMul) {
    return {bare, scores.scale, fullLike(y, 0), {}};
  }
  if (regroupsMatrices(y)) {
    scores = parseScores(y.operand(0), depth);
    if (scores.product) scores.bias = reshape(scores.bias, y.shape());
    if (scores.shown) scores.shown = reshape(scores.shown, y.shape());
    return scores;
  }
  if (depth == 0 || (y.op() != Op::Add && y.op() != Op::Select)) return {};
  const size_t first = y.op() == Op::Select ? 1 : 0;
  for (const size_t side : {0, 1}) {
    const Value other = y.operand(first + 1 - side);
    scores = parseScores(y.operand(first + side), depth - 1);
    if (!scores.product) continue;
    if (y.op() == Op::Add) {
      scores.bias = scores.bias + other;
      return scores;
    }
    const Value shown = side == 0 ? y.operand(0) : logicalNot(y.operand(0));
    scores.bias = select(shown, scores.bias, other);
    // Only a fill of -inf hides the product for certain. A finite fill has weight in a row that is masked entirely.
    if (uniformValue(other) != kMasked) scores.shown = scores.shown ? scores.shown & shown : shown;
    return scores;
  }
  return {};
}

/// The p of `select(isNaN(p), 0, p)`, which exporters write for rows that are masked entirely.
Value beneathGuard(Value y) {
  if (y.op() != Op::Select || uniformValue(y.operand(1)) != 0) return {};
  const Value negation = y.operand(0);
  const Value p = y.operand(2);
  if (negation.op() != Op::Xor || uniformValue(negation.operand(1)) != 1) return {};
  return negation.operand(0).op() == Op::Equal && negation.operand(0).node().operands == Values{p, p} ? p : Value();
}

Value untransposed(Value x) {
  if (!regroupsMatrices(x)) return transposeMatrix(x);
  return reshape(transposeMatrix(x.operand(0)), joined(sublist(x.shape(), 0, x.rank() - 2), {x.dim(-1), x.dim(-2)}));
}

}  // namespace

Value matchAttention(Value y) {
  if (y.op() != Op::MatMul || y.rank() < 3) return {};
  // Dropout is select(kept, boost * weights, 0).
  const Value left = y.operand(0);
  const bool drops = left.op() == Op::Select && uniformValue(left.operand(2)) == 0;
  double boost = 1;
  const Value undropped = drops ? withoutScale(left.operand(1), boost) : left;
  const Value guarded = beneathGuard(undropped);
  const Value weights = guarded ? guarded : undropped;
  if (weights.op() != Op::Softmax) return {};
  Scores scores = parseScores(weights.operand(0), 3);
  if (!scores.product) return {};
  const Value q = withoutScale(scores.product.operand(0), scores.scale);
  const Value k = untransposed(withoutScale(scores.product.operand(1), scores.scale));
  // The mask's shape separates examples from heads, and only in that shape does it broadcast without a copy.
  const Value mask = regroupsMatrices(scores.bias) ? scores.bias.operand(0) : scores.bias;
  const int64_t heads = mask.rank() > 3 ? mask.dim(-3) : 1;
  const auto asHeads = [&](Value x) {
    return reshape(x, {elementCount(mask.shape(), 0, mask.rank() - 2) / heads, heads, x.dim(-2), x.dim(-1)});
  };
  Values operands = {asHeads(q), asHeads(k), asHeads(y.operand(1)), asHeads(scores.bias)};
  if (scores.shown) operands.push_back(asHeads(scores.shown));
  Attributes attributes = {{"scale", scores.scale}, {"guarded", int64_t{guarded ? 1 : 0}}};
  if (drops) {
    // A Reshape after the comparison would keep the random numbers from being drawn in the kernel.
    const Value kept = left.operand(0);
    operands.push_back(kept.op() == Op::LessEqual ? lessEqual(asHeads(kept.operand(0)), asHeads(kept.operand(1)))
                                                  : asHeads(kept));
    attributes.set("boost", boost);
  }
  return reshape(apply(Op::Attention, operands, attributes), y.shape());
}

}  // namespace onnxfit
