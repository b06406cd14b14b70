// Array functions that append nodes to their operands' graph. They broadcast as NumPy does, and leave out nodes
// that would do nothing.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace onnxfit {

/// A value, or a number that takes on the dtype of the value that it meets.
struct Operand {
  Operand(Value value) : value(value) {}      // NOLINT(google-explicit-constructor)
  Operand(double number) : number(number) {}  // NOLINT(google-explicit-constructor)

  Value value;
  double number = 0;
};

/// Any primitive with one result.
Value apply(Op op, const Values& operands, const Attributes& attributes = {}, const Types& declared = {});

Value input(Graph& graph, const std::string& name, const TensorType& type);
Value state(Graph& graph, const std::string& name, const TensorType& type);
Value constant(Graph& graph, const Tensor& value);
/// A constant int64 vector.
Value constant(Graph& graph, const Ints& values);
Value full(Graph& graph, const TensorType& type, double value);
inline Value fullLike(Value x, double value) { return full(x.graph(), x.type(), value); }
/// 0, 1, 2, ... along `axis` of an int64 tensor whose other axes have size 1.
Value iota(Graph& graph, const Shape& shape, int64_t axis);

/// The value beneath all views.
Value storageOf(Value x);
/// The number that every element of `x` is known to equal.
std::optional<double> uniformValue(Value x);

Value elementwise(Op op, Operand a, Operand b);
inline Value operator+(Operand a, Operand b) { return elementwise(Op::Add, a, b); }
inline Value operator-(Operand a, Operand b) { return elementwise(Op::Sub, a, b); }
inline Value operator*(Operand a, Operand b) { return elementwise(Op::Mul, a, b); }
inline Value operator/(Operand a, Operand b) { return elementwise(Op::Div, a, b); }
inline Value operator&(Operand a, Operand b) { return elementwise(Op::And, a, b); }
inline Value operator|(Operand a, Operand b) { return elementwise(Op::Or, a, b); }
inline Value pow(Value a, Operand b) { return elementwise(Op::Pow, a, b); }
inline Value maximum(Operand a, Operand b) { return elementwise(Op::Max, a, b); }
inline Value minimum(Operand a, Operand b) { return elementwise(Op::Min, a, b); }
inline Value equal(Operand a, Operand b) { return elementwise(Op::Equal, a, b); }
inline Value less(Operand a, Operand b) { return elementwise(Op::Less, a, b); }
inline Value lessEqual(Operand a, Operand b) { return elementwise(Op::LessEqual, a, b); }
inline Value logicalNot(Value x) { return elementwise(Op::Xor, x, 1.0); }
inline Value isNaN(Value x) { return logicalNot(equal(x, x)); }
inline Value operator-(Value x) { return apply(Op::Neg, {x}); }
inline Value abs(Value x) { return apply(Op::Abs, {x}); }
inline Value exp(Value x) { return apply(Op::Exp, {x}); }
inline Value log(Value x) { return apply(Op::Log, {x}); }
inline Value log1p(Value x) { return apply(Op::Log1p, {x}); }
inline Value sqrt(Value x) { return apply(Op::Sqrt, {x}); }
inline Value tanh(Value x) { return apply(Op::Tanh, {x}); }
inline Value sigmoid(Value x) { return apply(Op::Sigmoid, {x}); }
inline Value erf(Value x) { return apply(Op::Erf, {x}); }
inline Value sin(Value x) { return apply(Op::Sin, {x}); }
inline Value cos(Value x) { return apply(Op::Cos, {x}); }
inline Value floor(Value x) { return apply(Op::Floor, {x}); }
inline Value square(Value x) { return x * x; }
/// At least one of the two choices must be a value.
Value select(Value condition, Operand ifTrue, Operand ifFalse);
Value cast(Value x, DType dtype);
Value sign(Value x);
/// log(1 + e^x), which large x cannot overflow.
Value softplus(Value x);

/// `value`, differentiated as if it were `carrier`.
inline Value straightThrough(Value value, Value carrier) { return apply(Op::StraightThrough, {value, carrier}); }
/// The same, for a value that is its carrier rounded. The carrier may be a Select that stops the gradient in places.
inline Value rounded(Value value, Value carrier) {
  return apply(Op::StraightThrough, {value, carrier}, {{"rounds", int64_t{1}}});
}
inline bool isRounding(Value x) { return x.op() == Op::StraightThrough && x.node().attributes.has("rounds"); }

Value reshape(Value x, const Shape& shape);
inline Value flat(Value x) { return reshape(x, {x.size()}); }
/// A matrix whose rows run over the axes before `axis`.
Value flatten(Value x, int64_t axis);
Value unsqueeze(Value x, int64_t axis);
Value squeeze(Value x, int64_t axis);
Value transpose(Value x, const Ints& order);
/// Swaps the last two axes.
Value transposeMatrix(Value x);
Value moveAxis(Value x, int64_t from, int64_t to);
Value broadcast(Value x, const Shape& shape);
Value slice(Value x, const Ints& start, const Ints& step, const Shape& shape);
Value sliceAxis(Value x, int64_t axis, int64_t start, int64_t count, int64_t step = 1);
Value reverse(Value x, int64_t axis);
Value pad(Value x, const Ints& start, const Ints& step, const Shape& shape);
Value concat(const Values& parts, int64_t axis);

Value gather(Value data, Value indices, int64_t axis);
Value scatterAdd(Value base, Value indices, Value updates, int64_t axis);
Value scatter(Value base, Value indices, Value updates, int64_t axis, const std::string& combine);
/// Indices in [-size, size) as int64 indices in [0, size). Any other is an error when the graph runs.
Value wrapIndices(Value indices, int64_t size);

Value reduce(Op op, Value x, Ints axes);
inline Value sum(Value x, const Ints& axes) { return reduce(Op::ReduceSum, x, axes); }
Value mean(Value x, const Ints& axes);
/// The sum of all elements, as a scalar.
Value total(Value x);
Value argMax(Value x, int64_t axis);
Value argSort(Value x, int64_t axis, bool descending);
Value cumSum(Value x, int64_t axis);

/// numpy.matmul for operands of rank 2 and above.
Value matmul(Value a, Value b);

}  // namespace onnxfit
