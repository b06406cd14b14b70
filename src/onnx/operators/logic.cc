#include <limits>

#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

template <Op kOp, bool kSwapped = false>
Value comparison(const OnnxNode& node) {
  return elementwise(kOp, node.input(kSwapped ? 1 : 0), node.input(kSwapped ? 0 : 1));
}

Value negation(const OnnxNode& node) { return logicalNot(node.input(0)); }
Value notANumber(const OnnxNode& node) { return isNaN(node.input(0)); }

/// Attention replaces the softmax of each row that is masked entirely, which is NaN. So would its gradient be, unless
/// the scores of those rows are replaced too.
Value safeInRows(Value isReplaced, Value x) {
  const Value weights = x.op() == Op::Cast ? x.operand(0) : x;
  const bool picksRows = isReplaced.rank() > 0 && isReplaced.dim(-1) == 1;
  if (weights.op() != Op::Softmax || !picksRows) return x;
  return cast(apply(Op::Softmax, {select(isReplaced, 0.0, weights.operand(0))}), x.dtype());
}

Value where(const OnnxNode& node) {
  return select(node.input(0), node.input(1), safeInRows(node.input(0), node.input(2)));
}

Value infinite(const OnnxNode& node) {
  const auto detect = [&](const char* name, double infinity) {
    return equal(node.input(0), infinity) & (node.flag(name, true) ? 1.0 : 0.0);
  };
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return detect("detect_positive", kInfinity) | detect("detect_negative", -kInfinity);
}

/// These attributes concern only casts to 8-bit floats, which are refused.
void ignoreRounding(const OnnxNode& node) { node.ignore({"saturate", "round_mode"}); }

// Training and evaluation skip the rounding to a 16-bit float.
Value convert(const OnnxNode& node) {
  ignoreRounding(node);
  const DType target = node.dtype("to");
  return cast(node.input(0), node.settings().mode == Mode::AsExported ? target : computeType(target));
}

Value convertLike(const OnnxNode& node) {
  ignoreRounding(node);
  return cast(node.input(0), node.input(1).dtype());
}

Value bitwiseNot(const OnnxNode& node) {
  return elementwise(Op::Xor, node.input(0), constant(node.graph(), Tensor::ofInts({node.input(0).dtype(), {}}, {-1})));
}

// A shift by the whole width or more wraps the factor to 0, and both x * 0 and x / 0 are 0.
Value bitShift(const OnnxNode& node) {
  const Value x = node.input(0);
  if (!isInteger(x.dtype())) reject("it needs integers, but got {}", nameOf(x.dtype()));
  const std::string direction = node.text("direction", "");
  if (direction != "LEFT" && direction != "RIGHT") reject("the direction \"{}\" is not LEFT or RIGHT", direction);
  const Value factor = elementwise(Op::Pow, 2.0, node.input(1));
  if (direction == "LEFT") return x * factor;
  if (isUnsignedInteger(x.dtype())) return x / factor;
  // Inverting a negative number before and after shifts ones in.
  const Value signBits = -cast(less(x, 0.0), x.dtype());
  return elementwise(Op::Xor, elementwise(Op::Xor, x, signBits) / factor, signBits);
}

}  // namespace

Operators logicOperators() {
  return {
      {"And", comparison<Op::And>, "-"},
      {"BitShift", bitShift, "-"},
      {"BitwiseAnd", comparison<Op::And>, "-"},
      {"BitwiseNot", bitwiseNot, "-"},
      {"BitwiseOr", comparison<Op::Or>, "-"},
      {"BitwiseXor", comparison<Op::Xor>, "-"},
      {"Cast", convert, "p"},
      {"CastLike", convertLike, "p-"},
      {"Equal", comparison<Op::Equal>, "-"},
      {"Greater", comparison<Op::Less, true>, "-"},
      {"GreaterOrEqual", comparison<Op::LessEqual, true>, "-"},
      {"IsInf", infinite, "-"},
      {"IsNaN", notANumber, "-"},
      {"Less", comparison<Op::Less>, "-"},
      {"LessOrEqual", comparison<Op::LessEqual>, "-"},
      {"Not", negation, "-"},
      {"Or", comparison<Op::Or>, "-"},
      {"Where", where, "-d"},
      {"Xor", comparison<Op::Xor>, "-"},
  };
}

}  // namespace onnxfit::onnx
