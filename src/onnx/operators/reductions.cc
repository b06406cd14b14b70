#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

Value dropAxesUnlessKept(const OnnxNode& node, Value reduced, const Ints& axes) {
  if (node.flag("keepdims", true)) return reduced;
  Shape shape;
  for (int64_t axis = 0; axis < reduced.rank(); ++axis) {
    if (!contains(axes, axis)) shape.push_back(reduced.dim(axis));
  }
  return reshape(reduced, shape);
}

template <Value (*kReduce)(Value, const Ints&)>
Value reduction(const OnnxNode& node) {
  const Value x = node.input(0);
  Ints axes = wrapAxes(node.intsOrInput("axes", 1).value_or(Ints()), x.rank());
  if (axes.empty() && !node.flag("noop_with_empty_axes")) axes = range(0, x.rank());
  return dropAxesUnlessKept(node, kReduce(x, axes), axes);
}

template <Op kOp>
Value primitive(Value x, const Ints& axes) {
  return reduce(kOp, x, axes);
}

// The norm's slope at zero is taken as zero, as in PyTorch, instead of 0/0.
Value euclideanNorm(Value x, const Ints& axes) {
  const Value squares = sum(square(isFloat(x.dtype()) ? x : cast(x, DType::F64)), axes);
  const Value isZero = equal(squares, 0.0);
  return cast(select(isZero, 0.0, sqrt(select(isZero, 1.0, squares))), x.dtype());
}

template <bool kLargest>
Value argExtremum(const OnnxNode& node) {
  Value x = node.input(0);
  const int64_t axis = node.axis(0);
  // -1 - x reverses the order of integers without overflow.
  if (!kLargest) x = isFloat(x.dtype()) ? -x : -x - 1.0;
  const Value index = node.flag("select_last_index")
                          ? static_cast<double>(x.dim(axis) - 1) - argMax(reverse(x, axis), axis)
                          : argMax(x, axis);
  return dropAxesUnlessKept(node, index, {axis});
}

Value cumulativeSum(const OnnxNode& node) {
  Value x = node.input(0);
  const int64_t axis = wrapAxis(node.knownScalar(1).integer(0), x.rank());
  if (node.flag("reverse")) x = reverse(x, axis);
  if (node.flag("exclusive") && x.dim(axis) > 0) {
    x = concat({fullLike(sliceAxis(x, axis, 0, 1), 0), sliceAxis(x, axis, 0, x.dim(axis) - 1)}, axis);
  }
  return node.flag("reverse") ? reverse(cumSum(x, axis), axis) : cumSum(x, axis);
}

}  // namespace

Operators reductionOperators() {
  return {
      {"ArgMax", argExtremum<true>, "-"},
      {"ArgMin", argExtremum<false>, "-"},
      {"CumSum", cumulativeSum, "d-"},
      {"ReduceL2", reduction<euclideanNorm>, "d-"},
      {"ReduceMax", reduction<primitive<Op::ReduceMax>>, "d-"},
      {"ReduceMean", reduction<mean>, "d-"},
      {"ReduceMin", reduction<primitive<Op::ReduceMin>>, "d-"},
      {"ReduceProd", reduction<primitive<Op::ReduceProd>>, "d-"},
      {"ReduceSum", reduction<sum>, "d-"},
  };
}

}  // namespace onnxfit::onnx
