// Each pattern looks at the last value of a possible spelling, and returns a composite that equals it, or nothing.
#pragma once

#include "ir/graph.h"

namespace onnxfit {

Value matchLayerNorm(Value y);
Value matchGelu(Value y);
Value matchAttention(Value y);

/// Tries `match(a, b)` on both orders of the operands, if `y` is the commutative operation `op`.
template <class Match>
Value eitherOrder(Value y, Op op, Match match) {
  if (y.op() != op) return {};
  const Value forward = match(y.operand(0), y.operand(1));
  return forward ? forward : match(y.operand(1), y.operand(0));
}

}  // namespace onnxfit
