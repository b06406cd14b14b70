// Formulas that several families share, in forms that are safe at their edges.
#pragma once

#include "ir/builder.h"

namespace onnxfit::onnx {

/// The root of a sum of powers. Its gradient at zero is zero instead of infinite, as that of PyTorch's norms is.
inline Value normRoot(Value powers, double exponent = 0.5) {
  const Value isZero = equal(powers, 0.0);
  const Value safe = select(isZero, 1.0, powers);
  return select(isZero, 0.0, exponent == 0.5 ? sqrt(safe) : pow(safe, exponent));
}

inline Value manhattanNorm(Value x, const Ints& axes) { return sum(abs(x), axes); }
inline Value euclideanNorm(Value x, const Ints& axes) { return normRoot(sum(square(x), axes)); }

/// x / norm, or zeros where the norm is zero.
inline Value dividedByNorm(Value x, Value norm) {
  const Value isZero = equal(norm, 0.0);
  return select(isZero, 0.0, x / select(isZero, 1.0, norm));
}

/// e^x - 1, in a form that does not cancel near zero.
inline Value expm1(Value x) { return tanh(0.5 * x) * (exp(x) + 1.0); }

/// x where it is positive, and alpha (e^(x / width) - 1) elsewhere.
inline Value exponentialUnit(Value x, double alpha, double width) {
  const Value positive = less(0.0, x);
  return select(positive, x, alpha * expm1(select(positive, 0.0, x) / width));
}

/// Halves go to the even neighbour.
inline Value nearestInteger(Value x) { return apply(Op::Round, {x}); }
inline Value clamp(Value x, double low, double high) { return minimum(maximum(x, low), high); }

}  // namespace onnxfit::onnx
