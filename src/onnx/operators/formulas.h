// Formulas that several families share, in forms that are safe at their edges.
#pragma once

#include "ir/builder.h"

namespace onnxfit::onnx {

/// A square root whose gradient at zero is zero instead of infinite, as that of PyTorch's norms is.
inline Value normRoot(Value squares) {
  const Value isZero = equal(squares, 0.0);
  return select(isZero, 0.0, sqrt(select(isZero, 1.0, squares)));
}

inline Value manhattanNorm(Value x, const Ints& axes) { return sum(abs(x), axes); }
inline Value euclideanNorm(Value x, const Ints& axes) { return normRoot(sum(square(x), axes)); }

/// x where it is positive, and alpha (e^(x / width) - 1) elsewhere.
inline Value exponentialUnit(Value x, double alpha, double width) {
  const Value positive = less(0.0, x);
  const Value exponent = select(positive, 0.0, x) / width;
  // This form of e^t - 1 does not cancel near zero.
  return select(positive, x, alpha * tanh(0.5 * exponent) * (exp(exponent) + 1.0));
}

/// Halves go to the even neighbour.
inline Value nearestInteger(Value x) { return apply(Op::Round, {x}); }
inline Value clamp(Value x, double low, double high) { return minimum(maximum(x, low), high); }

}  // namespace onnxfit::onnx
