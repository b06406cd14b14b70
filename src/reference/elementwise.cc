#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/random.h"
#include "reference/families.h"

namespace onnxfit::reference {
namespace {

uint64_t integerPower(int64_t base, int64_t exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? integerPower(base, exponent & 1) : 0;
  uint64_t result = 1;
  for (uint64_t factor = base; exponent > 0; exponent /= 2, factor *= factor) {
    if (exponent % 2 == 1) result *= factor;
  }
  return result;
}

/// Works on unsigned bits, so that overflow wraps.
uint64_t applyToBits(Op op, uint64_t a, uint64_t b, bool isUnsigned) {
  const auto signedA = static_cast<int64_t>(a);
  const auto signedB = static_cast<int64_t>(b);
  const bool less = isUnsigned ? a < b : signedA < signedB;
  switch (op) {
    case Op::Neg: return -a;
    case Op::Abs: return !isUnsigned && signedA < 0 ? -a : a;
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div:
      if (b == 0) return 0;
      if (isUnsigned) return a / b;
      return signedB == -1 ? -a : signedA / signedB;
    case Op::Rem: return b == 0 ? 0 : a - b * applyToBits(Op::Div, a, b, isUnsigned);
    case Op::Pow: return integerPower(signedA, signedB);
    case Op::Max: return less ? b : a;
    case Op::Min: return less ? a : b;
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::Equal: return a == b;
    case Op::Less: return less;
    case Op::LessEqual: return less || a == b;
    default: fail("{} is not defined on integers", nameOf(op));
  }
}

}  // namespace

double applyToReals(Op op, double a, double b) {
  switch (op) {
    case Op::Neg: return -a;
    case Op::Abs: return std::abs(a);
    case Op::Exp: return std::exp(a);
    case Op::Log: return std::log(a);
    case Op::Log1p: return std::log1p(a);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Tanh: return std::tanh(a);
    case Op::Sigmoid: return 1 / (1 + std::exp(-a));
    case Op::Erf: return std::erf(a);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Floor: return std::floor(a);
    case Op::Round: return std::nearbyint(a);
    case Op::StochasticRound: return roundStochastically(static_cast<float>(a), static_cast<float>(b));
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return a / b;
    case Op::Rem: return std::fmod(a, b);
    case Op::Pow: return std::pow(a, b);
    case Op::Max: return a > b || std::isnan(a) ? a : b;
    case Op::Min: return a < b || std::isnan(a) ? a : b;
    case Op::Equal: return a == b;
    case Op::Less: return a < b;
    case Op::LessEqual: return a <= b;
    default: fail("{} is not defined on floats", nameOf(op));
  }
}

int64_t applyToIntegers(Op op, int64_t a, int64_t b, bool isUnsigned) {
  return static_cast<int64_t>(applyToBits(op, a, b, isUnsigned));
}

Tensor evaluateElementwise(const Node& node, const Tensors& operands) {
  const Tensor& a = operands.front();
  const Tensor& b = operands.back();
  if (node.op == Op::Cast) return a.converted(node.types[0].dtype);
  Tensor result(node.types[0]);
  const int64_t width = byteSize(result.dtype());
  for (int64_t i = 0; i < result.size(); ++i) {
    if (node.op == Op::Select) {
      std::memcpy(result.data() + i * width, operands[a.integer(i) != 0 ? 1 : 2].data() + i * width, width);
    } else if (isFloat(a.dtype())) {
      result.setReal(i, applyToReals(node.op, a.real(i), b.real(i)));
    } else {
      result.setInteger(i, applyToIntegers(node.op, a.integer(i), b.integer(i), isUnsignedInteger(a.dtype())));
    }
  }
  return result;
}

}  // namespace onnxfit::reference
