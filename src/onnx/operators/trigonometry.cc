// Circular and hyperbolic functions that are not primitives. The gradient of a branch that is not selected is still
// computed, so each branch is fed a harmless number where the other one applies.
#include <numbers>

#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

/// From here on x^2 + 1 rounds to x^2, even in float64.
constexpr double kHuge = 1 << 28;

/// Halving the angle twice brings x from [-1, 1] below 0.2, where each term of the series gains 4.6 bits.
Value arcTangentWithinOne(Value x) {
  for (int i = 0; i < 2; ++i) x = x / (1.0 + sqrt(1.0 + square(x)));
  const int lastPower = x.dtype() == DType::F64 ? 23 : 11;
  Value series = fullLike(x, 1.0 / lastPower);
  for (int power = lastPower - 2; power > 0; power -= 2) series = 1.0 / power - square(x) * series;
  return 4.0 * x * series;
}

Value arcTangent(Value x) {
  const Value isSteep = less(1.0, abs(x));
  const Value angle = arcTangentWithinOne(select(isSteep, 1.0 / select(isSteep, x, 1.0), x));
  return select(isSteep, sign(x) * (std::numbers::pi / 2) - angle, angle);
}

Value arcSine(Value x) { return 2.0 * arcTangentWithinOne(x / (1.0 + sqrt((1.0 - x) * (1.0 + x)))); }
Value arcCosine(Value x) { return 2.0 * arcTangent(sqrt((1.0 - x) / (1.0 + x))); }
Value tangent(Value x) { return sin(x) / cos(x); }

// e^x overflows a little before cosh(x) does, so it is applied in two halves.
Value hyperbolicCosine(Value x) {
  const auto halfExp = [](Value root) { return 0.5 * root * root; };
  return halfExp(exp(0.5 * x)) + halfExp(exp(-0.5 * x));
}

// The difference of two exponentials would cancel near zero.
Value hyperbolicSine(Value x) { return tanh(x) * hyperbolicCosine(x); }

/// `formula(x)` for a function that tends to log(2x), without the overflow of its x^2.
Value withLogarithmicTail(Value x, Value (*formula)(Value)) {
  const Value isHuge = less(kHuge, x);
  return select(isHuge, log(select(isHuge, x, 1.0)) + std::numbers::ln2, formula(select(isHuge, 2.0, x)));
}

Value areaSine(Value x) {
  // Unlike abs and sign, this keeps the gradient at zero.
  const Value side = select(less(x, 0.0), -1.0, fullLike(x, 1));
  return side *
         withLogarithmicTail(side * x, [](Value a) { return log1p(a + square(a) / (1.0 + sqrt(1.0 + square(a)))); });
}

Value areaCosine(Value x) {
  return withLogarithmicTail(x, [](Value a) { return log1p(a - 1.0 + sqrt(a - 1.0) * sqrt(a + 1.0)); });
}

Value areaTangent(Value x) { return 0.5 * (log1p(x) - log1p(-x)); }

template <Value (*kFunction)(Value)>
Value ofAngles(const OnnxNode& node) {
  return kFunction(node.input(0));
}

}  // namespace

Operators trigonometryOperators() {
  return {
      {"Acos", ofAngles<arcCosine>},        {"Acosh", ofAngles<areaCosine>},    {"Asin", ofAngles<arcSine>},
      {"Asinh", ofAngles<areaSine>},        {"Atan", ofAngles<arcTangent>},     {"Atanh", ofAngles<areaTangent>},
      {"Cosh", ofAngles<hyperbolicCosine>}, {"Sinh", ofAngles<hyperbolicSine>}, {"Tan", ofAngles<tangent>},
  };
}

}  // namespace onnxfit::onnx
