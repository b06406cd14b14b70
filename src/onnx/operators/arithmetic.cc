#include "onnx/operators/families.h"
#include "onnx/operators/formulas.h"

namespace onnxfit::onnx {
namespace {

template <Op kOp>
Value unary(const OnnxNode& node) {
  return apply(kOp, {node.input(0)});
}

template <Op kOp>
Value variadic(const OnnxNode& node) {
  const Values inputs = node.inputs();
  Value result = inputs[0];
  for (size_t i = 1; i < inputs.size(); ++i) result = elementwise(kOp, result, inputs[i]);
  return result;
}

template <Op kOp>
Value binary(const OnnxNode& node) {
  return elementwise(kOp, node.input(0), node.input(1));
}

Value average(const OnnxNode& node) { return variadic<Op::Add>(node) / static_cast<double>(node.inputs().size()); }
Value reciprocal(const OnnxNode& node) { return 1.0 / node.input(0); }
Value ceiling(const OnnxNode& node) { return -floor(-node.input(0)); }
Value signum(const OnnxNode& node) { return sign(node.input(0)); }

Value exponentialMinusOne(const OnnxNode& node) { return expm1(node.input(0)); }

/// Whether `x` is made of squares or higher powers, by sums and products, as what lies under a norm's root is. At
/// zero, the chain rule would multiply their gradient of 0 by the root's infinite one.
bool isSumOfPowers(const OnnxNode& node, Value x, bool isTerm = false, int depth = 10) {
  x = storageOf(x);
  if (depth == 0) return false;
  const auto holdsFor = [&](int position) { return isSumOfPowers(node, x.operand(position), isTerm, depth - 1); };
  const auto isTermAt = [&](int position) { return isSumOfPowers(node, x.operand(position), true, depth - 1); };
  // A norm may weight or mask its terms, but only a constant scales the whole of it.
  const auto isFactor = [&](int position) { return isTerm || node.isConstant(x.operand(position)); };
  switch (x.op()) {
    case Op::Abs: return true;
    case Op::Pow: return uniformValue(x.operand(1)) > 1 || holdsFor(0);
    case Op::Mul:
    case Op::MatMul:
      if (storageOf(x.operand(0)) == storageOf(x.operand(1))) return true;
      return holdsFor(0) ? isFactor(1) || holdsFor(1) : isFactor(0) && holdsFor(1);
    case Op::Add: return isTermAt(0) && isTermAt(1);
    case Op::CumSum:
    case Op::ReduceSum:
    case Op::SumPool: return isTermAt(0);
    case Op::Cast:
    case Op::Div:
    case Op::Gather:
    case Op::Pad:
    case Op::ReduceMax:
    case Op::ReduceMin: return holdsFor(0);
    default: return false;
  }
}

Value squareRoot(const OnnxNode& node) {
  const Value x = node.input(0);
  return isSumOfPowers(node, x) ? normRoot(x) : sqrt(x);
}

// The result has the base's dtype, but a fractional exponent must not be truncated on the way.
Value power(const OnnxNode& node) {
  const Value base = node.input(0);
  const Value exponent = node.input(1);
  if (isFloat(base.dtype()) && exponent.size() == 1 && node.isConstant(exponent) && isSumOfPowers(node, base)) {
    const double root = node.known(exponent).real(0);
    if (root > 0 && root < 1) return broadcast(normRoot(base, root), broadcastShapes(base.shape(), exponent.shape()));
  }
  const DType working = !isFloat(base.dtype()) && isFloat(exponent.dtype()) ? DType::F64 : base.dtype();
  return cast(pow(cast(base, working), cast(exponent, working)), base.dtype());
}

// With `fmod` the result has the dividend's sign, as in C; without, the divisor's, as in Python.
Value modulo(const OnnxNode& node) {
  const Value divisor = node.input(1);
  const Value remainder = elementwise(Op::Rem, node.input(0), divisor);
  if (node.flag("fmod")) return remainder;
  const Value wrongSign = (less(remainder, 0.0) & less(0.0, divisor)) | (less(0.0, remainder) & less(divisor, 0.0));
  return select(wrongSign, remainder + divisor, remainder);
}

Value clip(const OnnxNode& node) {
  Value x = node.input(0);
  if (node.has("min") || node.hasInput(1)) x = maximum(x, node.inputOr(1, node.real("min", 0)));
  if (node.has("max") || node.hasInput(2)) x = minimum(x, node.inputOr(2, node.real("max", 0)));
  return x;
}

}  // namespace

Operators arithmeticOperators() {
  return {
      {"Abs", unary<Op::Abs>},
      {"Add", binary<Op::Add>},
      {"Ceil", ceiling},
      {"Clip", clip, "d-"},
      {"Cos", unary<Op::Cos>},
      {"Div", binary<Op::Div>},
      {"Erf", unary<Op::Erf>},
      {"Exp", unary<Op::Exp>},
      {"Expm1", exponentialMinusOne},
      {"Floor", unary<Op::Floor>},
      {"Log", unary<Op::Log>},
      {"Log1p", unary<Op::Log1p>},
      {"Max", variadic<Op::Max>},
      {"Mean", average},
      {"Min", variadic<Op::Min>},
      {"Mod", modulo, "d-"},
      {"Mul", binary<Op::Mul>},
      {"Neg", unary<Op::Neg>},
      {"Pow", power, "d-"},
      {"Reciprocal", reciprocal},
      {"Round", unary<Op::Round>},
      {"Sigmoid", unary<Op::Sigmoid>},
      {"Sign", signum},
      {"Sin", unary<Op::Sin>},
      {"Sqrt", squareRoot},
      {"Sub", binary<Op::Sub>},
      {"Sum", variadic<Op::Add>},
      {"Tanh", unary<Op::Tanh>},
  };
}

}  // namespace onnxfit::onnx
