#include <algorithm>
#include <limits>

#include "onnx/operators/families.h"
#include "onnx/operators/formulas.h"

namespace onnxfit::onnx {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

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
  std::ranges::sort(axes);
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  if (!node.flag("noop_with_empty_axes") && axes.empty()) axes = range(0, x.rank());
  return dropAxesUnlessKept(node, kReduce(x, axes), axes);
}

template <Op kOp>
Value primitive(Value x, const Ints& axes) {
  return reduce(kOp, x, axes);
}

/// Integers are reduced as doubles, and the result is truncated.
template <Value (*kReduce)(Value, const Ints&)>
Value inFloats(Value x, const Ints& axes) {
  return cast(kReduce(isFloat(x.dtype()) ? x : cast(x, DType::F64), axes), x.dtype());
}

Value sumOfSquares(Value x, const Ints& axes) { return sum(square(x), axes); }
Value logSum(Value x, const Ints& axes) { return log(sum(x, axes)); }

// Any shift near the maximum prevents overflow, and a rounded one has no gradient to compute.
Value logSumExp(Value x, const Ints& axes) {
  const Value largest = nearestInteger(reduce(Op::ReduceMax, x, axes));
  const Value shift = select(less(abs(largest), kInfinity), largest, 0.0);
  return shift + logSum(exp(x - shift), axes);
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

/// Moves the elements `distance` places up an axis, with `fill` coming in.
Value delayed(Value x, int64_t axis, int64_t distance, double fill) {
  return concat({fullLike(sliceAxis(x, axis, 0, distance), fill), sliceAxis(x, axis, 0, x.dim(axis) - distance)}, axis);
}

/// Combines each element with all before it on an axis. Each round doubles the span that an element covers.
Value scanByDoubling(Value x, int64_t axis, Value (*combine)(Value, Value), double neutral) {
  for (int64_t span = 1; span < x.dim(axis); span *= 2) x = combine(x, delayed(x, axis, span, neutral));
  return x;
}

// Nothing is divided, so zeros have the right gradient.
Value cumProd(Value x, int64_t axis) {
  return scanByDoubling(
      x, axis, [](Value a, Value b) { return a * b; }, 1);
}

Value logAddExp(Value a, Value b) {
  const Value larger = maximum(a, b);
  return larger + log1p(exp(select(less(abs(larger), kInfinity), minimum(a, b) - larger, 0.0)));
}

Value logCumSumExp(const OnnxNode& node) { return scanByDoubling(node.input(0), node.axis(0), logAddExp, -kInfinity); }

template <Value (*kScan)(Value, int64_t), int kNeutral>
Value cumulative(const OnnxNode& node) {
  Value x = node.input(0);
  const int64_t axis = wrapAxis(node.knownScalar(1).integer(0), x.rank());
  if (node.flag("reverse")) x = reverse(x, axis);
  if (node.flag("exclusive") && x.dim(axis) > 0) x = delayed(x, axis, 1, kNeutral);
  return node.flag("reverse") ? reverse(kScan(x, axis), axis) : kScan(x, axis);
}

}  // namespace

Operators reductionOperators() {
  return {
      {"ArgMax", argExtremum<true>, "-"},
      {"ArgMin", argExtremum<false>, "-"},
      {"CumProd", cumulative<cumProd, 1>, "d-"},
      {"CumSum", cumulative<cumSum, 0>, "d-"},
      {"LogCumSumExp", logCumSumExp},
      {"ReduceL1", reduction<manhattanNorm>, "d-"},
      {"ReduceL2", reduction<inFloats<euclideanNorm>>, "d-"},
      {"ReduceLogSum", reduction<inFloats<logSum>>, "d-"},
      {"ReduceLogSumExp", reduction<inFloats<logSumExp>>, "d-"},
      {"ReduceMax", reduction<primitive<Op::ReduceMax>>, "d-"},
      {"ReduceMean", reduction<mean>, "d-"},
      {"ReduceMin", reduction<primitive<Op::ReduceMin>>, "d-"},
      {"ReduceProd", reduction<primitive<Op::ReduceProd>>, "d-"},
      {"ReduceSum", reduction<sum>, "d-"},
      {"ReduceSumSquare", reduction<sumOfSquares>, "d-"},
  };
}

}  // namespace onnxfit::onnx
