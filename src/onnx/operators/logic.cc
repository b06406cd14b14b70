#include <limits>

#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

template <Op kOp, bool kSwapped = false>
Value binary(const OnnxNode& node) {
  return elementwise(kOp, node.input(kSwapped ? 1 : 0), node.input(kSwapped ? 0 : 1));
}

Value negation(const OnnxNode& node) { return logicalNot(node.input(0)); }
Value where(const OnnxNode& node) { return select(node.input(0), node.input(1), node.input(2)); }
Value notANumber(const OnnxNode& node) { return isNaN(node.input(0)); }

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
  if (!isUnsignedInteger(x.dtype())) reject("it needs unsigned integers, but got {}", nameOf(x.dtype()));
  const std::string direction = node.text("direction", "");
  if (direction != "LEFT" && direction != "RIGHT") reject("the direction \"{}\" is not LEFT or RIGHT", direction);
  const Value factor = elementwise(Op::Pow, 2.0, node.input(1));
  return direction == "LEFT" ? x * factor : x / factor;
}

}  // namespace

Operators logicOperators() {
  return {
      {"And", binary<Op::And>, "-"},
      {"BitShift", bitShift, "-"},
      {"BitwiseAnd", binary<Op::And>, "-"},
      {"BitwiseNot", bitwiseNot, "-"},
      {"BitwiseOr", binary<Op::Or>, "-"},
      {"BitwiseXor", binary<Op::Xor>, "-"},
      {"Cast", convert, "p"},
      {"CastLike", convertLike, "p-"},
      {"Equal", binary<Op::Equal>, "-"},
      {"Greater", binary<Op::Less, true>, "-"},
      {"GreaterOrEqual", binary<Op::LessEqual, true>, "-"},
      {"IsInf", infinite, "-"},
      {"IsNaN", notANumber, "-"},
      {"Less", binary<Op::Less>, "-"},
      {"LessOrEqual", binary<Op::LessEqual>, "-"},
      {"Not", negation, "-"},
      {"Or", binary<Op::Or>, "-"},
      {"Where", where, "-d"},
      {"Xor", binary<Op::Xor>, "-"},
  };
}

}  // namespace onnxfit::onnx
