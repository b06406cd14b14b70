#pragma once

#include "ir/builder.h"

namespace onnxfit {

/// The same value, as a view that no pass sees through. What is computed from it neither merges with the same nodes on
/// `x` itself, nor fuses with the node that made `x`.
inline Value behindBarrier(Value x) {
  const Attributes whole = {{"start", Ints(x.rank(), 0)}, {"step", Ints(x.rank(), 1)}};
  return apply(Op::Slice, {x}, whole, {x.type()});
}

inline bool isBarrier(Value x) {
  return x.op() == Op::Slice && x.type() == x.operand(0).type() &&
         x.node().attributes.ints("step") == Ints(x.rank(), 1);
}

}  // namespace onnxfit
