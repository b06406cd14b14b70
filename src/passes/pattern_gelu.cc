// Exporters order and group GELU's arithmetic in many ways. Instead of listing them, this evaluates the expression
// at a few points. A short formula of smooth operations that agrees with GELU at all of them is GELU.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "ir/builder.h"
#include "ir/composites.h"
#include "passes/patterns.h"

namespace onnxfit {
namespace {

constexpr std::array kProbes = {-9.0, -2.3, -1.1, -0.4, 0.2, 0.7, 1.5, 2.9, 30.0};
constexpr int kLongestFormula = 40;

/// The value of `y` where x = `at`, or NaN if it is not a short formula in x alone.
double evaluateAt(Value y, Value x, double at, int& budget) {
  if (y == x) return at;
  if (const std::optional<double> number = uniformValue(y)) return *number;
  if (--budget < 0) return NAN;
  const auto operand = [&](size_t position) { return evaluateAt(y.operand(position), x, at, budget); };
  switch (y.op()) {
    case Op::Add: return operand(0) + operand(1);
    case Op::Mul: return operand(0) * operand(1);
    case Op::Div: return operand(0) / operand(1);
    case Op::Erf: return std::erf(operand(0));
    case Op::Tanh: return std::tanh(operand(0));
    default: return NAN;
  }
}

double geluAt(double x, bool tanhForm) {
  const double cubic = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  return 0.5 * x * (1 + (tanhForm ? std::tanh(cubic) : std::erf(x / std::numbers::sqrt2)));
}

/// Tries `x` and the factors of `x` as GELU's argument.
Value matchWithArgument(Value y, Value x, int depth) {
  // The file's constants are rounded to its dtype.
  const double tolerance = y.dtype() == DType::F64 ? 1e-13 : 2e-7;
  for (const bool tanhForm : {false, true}) {
    const bool agrees = std::ranges::all_of(kProbes, [&](double at) {
      int budget = kLongestFormula;
      return std::abs(evaluateAt(y, x, at, budget) - geluAt(at, tanhForm)) <= tolerance * std::abs(at);
    });
    if (agrees) return gelu(x, tanhForm);
  }
  if (depth == 0 || (x.op() != Op::Mul && x.op() != Op::Div)) return {};
  const Value left = matchWithArgument(y, x.operand(0), depth - 1);
  return left ? left : matchWithArgument(y, x.operand(1), depth - 1);
}

}  // namespace

Value matchGelu(Value y) { return isFloat(y.dtype()) && isElementwise(y.op()) ? matchWithArgument(y, y, 2) : Value(); }

}  // namespace onnxfit
