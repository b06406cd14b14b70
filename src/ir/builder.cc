#include "ir/builder.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"

namespace onnxfit {
namespace {

Value asValue(Operand operand, Value partner) {
  if (operand.value) return operand.value;
  if (!partner) fail("an operation on numbers alone has no dtype");
  return full(partner.graph(), {partner.dtype(), {}}, operand.number);
}

/// A Slice or a Pad.
Value strided(Op op, Value x, const Ints& start, const Ints& step, const Shape& shape) {
  if (shape == x.shape() && start == Ints(shape.size(), 0) && step == Ints(shape.size(), 1)) return x;
  return apply(op, {x}, {{"start", start}, {"step", step}}, {{x.dtype(), shape}});
}

}  // namespace

Value apply(Op op, const Values& operands, const Attributes& attributes, const Types& declared) {
  if (operands.empty() || !operands[0]) fail("{}: an operand is missing", nameOf(op));
  return operands[0].graph().add(op, operands, attributes, declared).result();
}

Value input(Graph& graph, const std::string& name, const TensorType& type) {
  return graph.add(Op::Input, {}, {{"name", name}}, {type}).result();
}

Value state(Graph& graph, const std::string& name, const TensorType& type) {
  return graph.add(Op::State, {}, {{"name", name}}, {type}).result();
}

Value constant(Graph& graph, const Tensor& value) { return graph.add(Op::Constant, {}, {{"value", value}}).result(); }

Value constant(Graph& graph, const Ints& values) {
  return constant(graph, Tensor::ofInts({DType::I64, {std::ssize(values)}}, values));
}

Value full(Graph& graph, const TensorType& type, double value) {
  return broadcast(constant(graph, Tensor::scalar(type.dtype, value)), type.shape);
}

Value iota(Graph& graph, const Shape& shape, int64_t axis) {
  const int64_t size = permuted(shape, {axis})[0];
  if (size > kMostFoldedElements)
    reject("it needs a range of {} numbers, and the most is {}", size, kMostFoldedElements);
  return reshape(constant(graph, range(0, size)), replaced(Shape(shape.size(), 1), axis, size));
}

Value storageOf(Value x) {
  while (isView(x.op())) x = x.operand(0);
  return x;
}

std::optional<double> uniformValue(Value x) {
  x = storageOf(x);
  if (x.op() != Op::Constant || x.size() != 1) return std::nullopt;
  return x.node().attributes.tensor("value").real(0);
}

Value elementwise(Op op, Operand a, Operand b) {
  const Value left = asValue(a, b.value);
  const Value right = asValue(b, a.value);
  const Shape shape = broadcastShapes(left.shape(), right.shape());
  return apply(op, {broadcast(left, shape), broadcast(right, shape)});
}

Value select(Value condition, Operand ifTrue, Operand ifFalse) {
  const Value left = asValue(ifTrue, ifFalse.value);
  const Value right = asValue(ifFalse, ifTrue.value);
  const Shape shape = broadcastShapes(condition.shape(), broadcastShapes(left.shape(), right.shape()));
  return apply(Op::Select, {broadcast(condition, shape), broadcast(left, shape), broadcast(right, shape)});
}

Value cast(Value x, DType dtype) { return x.dtype() == dtype ? x : apply(Op::Cast, {x}, {}, {{dtype, x.shape()}}); }

Value sign(Value x) { return cast(less(0.0, x), x.dtype()) - cast(less(x, 0.0), x.dtype()); }

Value softplus(Value x) {
  // One comparison picks the branch of both terms, so that their gradients add up to 1/2 at x = 0.
  const Value positive = less(0.0, x);
  return select(positive, x, 0.0) + log1p(exp(select(positive, -x, x)));
}

Value reshape(Value x, const Shape& shape) {
  if (x.op() == Op::Reshape) x = x.operand(0);
  if (x.shape() == shape) return x;
  return apply(Op::Reshape, {x}, {}, {{x.dtype(), shape}});
}

Value flatten(Value x, int64_t axis) {
  return reshape(x, {elementCount(sublist(x.shape(), 0, axis)), elementCount(x.shape(), axis, x.rank())});
}

Value unsqueeze(Value x, int64_t axis) {
  return reshape(x, joined(joined(sublist(x.shape(), 0, axis), {1}), sublist(x.shape(), axis, x.rank())));
}

Value squeeze(Value x, int64_t axis) {
  return reshape(x, joined(sublist(x.shape(), 0, axis), sublist(x.shape(), axis + 1, x.rank())));
}

Value transpose(Value x, const Ints& order) {
  if (order == range(0, x.rank())) return x;
  if (x.op() == Op::Transpose && std::ssize(order) == x.rank() && isPermutation(order)) {
    return transpose(x.operand(0), permuted(x.node().attributes.ints("order"), order));
  }
  return apply(Op::Transpose, {x}, {{"order", order}});
}

Value transposeMatrix(Value x) { return moveAxis(x, x.rank() - 1, x.rank() - 2); }

Value moveAxis(Value x, int64_t from, int64_t to) {
  if (std::min(from, to) < 0 || std::max(from, to) >= x.rank()) reject("{} has too few axes", toString(x.shape()));
  Ints order = range(0, x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return transpose(x, order);
}

Value broadcast(Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  if (x.op() == Op::Broadcast && broadcastShapes(x.shape(), shape) == shape) x = x.operand(0);
  if (x.rank() < std::ssize(shape)) x = reshape(x, joined(Shape(shape.size() - x.rank(), 1), x.shape()));
  return x.shape() == shape ? x : apply(Op::Broadcast, {x}, {}, {{x.dtype(), shape}});
}

Value slice(Value x, const Ints& start, const Ints& step, const Shape& shape) {
  return strided(Op::Slice, x, start, step, shape);
}

Value sliceAxis(Value x, int64_t axis, int64_t start, int64_t count, int64_t step) {
  return slice(x, replaced(Ints(x.rank(), 0), axis, start), replaced(Ints(x.rank(), 1), axis, step),
               replaced(x.shape(), axis, count));
}

Value reverse(Value x, int64_t axis) { return sliceAxis(x, axis, x.dim(axis) - 1, x.dim(axis), -1); }

Value pad(Value x, const Ints& start, const Ints& step, const Shape& shape) {
  return strided(Op::Pad, x, start, step, shape);
}

Value concat(const Values& parts, int64_t axis) {
  return parts.size() == 1 ? parts[0] : apply(Op::Concat, parts, {{"axis", axis}});
}

Value gather(Value data, Value indices, int64_t axis) { return apply(Op::Gather, {data, indices}, {{"axis", axis}}); }

Value scatterAdd(Value base, Value indices, Value updates, int64_t axis) {
  return apply(Op::ScatterAdd, {base, indices, updates}, {{"axis", axis}});
}

Value scatter(Value base, Value indices, Value updates, int64_t axis, const std::string& combine) {
  return apply(Op::Scatter, {base, indices, updates}, {{"axis", axis}, {"combine", combine}});
}

Value wrapIndices(Value indices, int64_t size) {
  if (!isInteger(indices.dtype())) reject("indices must be integers, but are {}", nameOf(indices.dtype()));
  const Value checked =
      apply(Op::CheckIndex, {cast(indices, DType::I64)}, {{"low", -size}, {"high", size}, {"noun", "index"}});
  return select(less(checked, 0.0), checked + static_cast<double>(size), checked);
}

Value reduce(Op op, Value x, Ints axes) {
  std::erase_if(axes, [&](int64_t axis) { return x.dim(axis) == 1; });
  std::ranges::sort(axes);
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  return axes.empty() ? x : apply(op, {x}, {{"axes", axes}});
}

Value mean(Value x, const Ints& axes) {
  return sum(x, axes) / static_cast<double>(elementCount(permuted(x.shape(), axes)));
}

Value total(Value x) { return reshape(sum(x, range(0, x.rank())), {}); }
Value argMax(Value x, int64_t axis) { return apply(Op::ArgMax, {x}, {{"axis", axis}}); }

Value argSort(Value x, int64_t axis, bool descending) {
  return apply(Op::ArgSort, {x}, {{"axis", axis}, {"descending", int64_t{descending ? 1 : 0}}});
}

Value cumSum(Value x, int64_t axis) { return apply(Op::CumSum, {x}, {{"axis", axis}}); }

Value matmul(Value a, Value b) {
  if (a.rank() < 2 || b.rank() < 2 || a.dim(-1) != b.dim(-2)) {
    reject("cannot multiply matrices of shapes {} and {}", toString(a.shape()), toString(b.shape()));
  }
  if (b.rank() == 2) {
    // One tall product instead of a batch of small ones, which also makes b's gradient a single product.
    return reshape(apply(Op::MatMul, {flatten(a, a.rank() - 1), b}), replaced(a.shape(), a.rank() - 1, b.dim(1)));
  }
  const Shape batch = broadcastShapes(sublist(a.shape(), 0, a.rank() - 2), sublist(b.shape(), 0, b.rank() - 2));
  const auto batched = [&](Value x) { return broadcast(x, joined(batch, {x.dim(-2), x.dim(-1)})); };
  return apply(Op::MatMul, {batched(a), batched(b)});
}

}  // namespace onnxfit
