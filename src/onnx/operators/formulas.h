// Formulas that several families share, in forms that are safe at their edges.
#pragma once

#include "ir/builder.h"

namespace onnxfit::onnx {

/// A square root whose slope at zero is zero instead of infinite, as that of PyTorch's norms is.
inline Value normRoot(Value squares) {
  const Value isZero = equal(squares, 0.0);
  return select(isZero, 0.0, sqrt(select(isZero, 1.0, squares)));
}

inline Value manhattanNorm(Value x, const Ints& axes) { return sum(abs(x), axes); }
inline Value euclideanNorm(Value x, const Ints& axes) { return normRoot(sum(square(x), axes)); }

/// Halves go to the even neighbour.
inline Value nearestInteger(Value x) { return apply(Op::Round, {x}); }
inline Value clamp(Value x, double low, double high) { return minimum(maximum(x, low), high); }

}  // namespace onnxfit::onnx
