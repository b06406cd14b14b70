#include "passes/passes.h"

#include <algorithm>
#include <map>

#include "base/measures.h"
#include "ir/builder.h"
#include "ir/rewrite.h"
#include "reference/oracle.h"

namespace onnxfit {
namespace {

/// Folding a larger constant on the oracle would slow the compile, and the result would bloat every executable.
constexpr int64_t kLargestFold = 1 << 16;

Value simplified(Value value);

/// A small view of a constant. The oracle would also store each broadcast on the way, so those must not be vast.
bool isFoldable(Value value) {
  if (value.size() > kLargestFold) return false;
  for (; isView(value.op()); value = value.operand(0)) {
    if (value.size() > 64 * kLargestFold) return false;
  }
  return value.op() == Op::Constant;
}

/// A constant whose elements are all equal becomes a broadcast scalar, which the other rules can see through.
Value compactConstant(Graph& graph, const Tensor& value) {
  if (value.size() <= 1 || !isUniform(value)) return constant(graph, value);
  return broadcast(constant(graph, value.strided({}, {})), value.shape());
}

Value fold(const Node& node) {
  if (node.op == Op::Constant) return compactConstant(*node.graph, node.attributes.tensor("value"));
  if (isLeaf(node.op) || isView(node.op) || node.types.size() != 1) return {};
  if (isCollective(node.op) || node.op == Op::Place) return {};  // Neither is local arithmetic.
  if (!std::ranges::all_of(node.operands, isFoldable) || node.types[0].size() > kLargestFold) return {};
  return compactConstant(*node.graph, reference::Evaluator(nullptr)(node.result()));
}

/// f(broadcast(a), broadcast(b)) = broadcast(f(a, b))
Value narrow(const Node& node) {
  Values sources;
  Shape shape;
  for (Value operand : node.operands) {
    if (operand.op() != Op::Broadcast) return {};
    sources.push_back(operand.operand(0));
    shape = broadcastShapes(shape, sources.back().shape());
  }
  if (shape == node.types[0].shape) return {};
  for (Value& source : sources) source = broadcast(source, shape);
  const Value small = apply(node.op, sources, node.attributes, {{node.types[0].dtype, shape}});
  return broadcast(simplified(small), node.types[0].shape);
}

Value expandPower(Value x, double exponent) {
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (!isFloat(x.dtype())) return {};
  if (exponent == 0.5) return sqrt(x);
  if (exponent == -0.5) return 1.0 / sqrt(x);
  return exponent == -1 ? 1.0 / x : Value();
}

/// A tensor that lies among zeros, from `start` on.
struct Padded {
  explicit Padded(Value x) : inner(x), start(x.rank()) {
    if (x.op() != Op::Pad || x.node().attributes.ints("step") != Ints(x.rank(), 1)) return;
    inner = x.operand(0);
    start = x.node().attributes.ints("start");
  }

  /// Its parts that are not zero, by where they start.
  void addParts(std::multimap<int64_t, Value>& parts, int64_t axis) const {
    const bool isJoined = inner.op() == Op::Concat && inner.node().attributes.integer("axis") == axis;
    int64_t at = start[axis];
    for (const Value part : isJoined ? inner.node().operands : Values{inner}) {
      if (uniformValue(part) != 0) parts.emplace(at, part);
      at += part.dim(axis);
    }
  }

  Value inner;
  Ints start;
};

/// With zeros in the gaps. Null if the parts overlap.
Value joinParts(const std::multimap<int64_t, Value>& parts, int64_t axis) {
  Values all;
  int64_t end = parts.begin()->first;
  for (const auto& [start, part] : parts) {
    if (start < end) return {};
    if (start > end) all.push_back(full(part.graph(), {part.dtype(), replaced(part.shape(), axis, start - end)}, 0));
    all.push_back(part);
    end = start + part.dim(axis);
  }
  return concat(all, axis);
}

/// The gradients of slices along one axis, in any order: pad(a) + pad(b) = pad(concat(a, zeros, b))
Value joinPads(Value a, Value b) {
  if (b.op() != Op::Pad || (a.op() != Op::Pad && a.op() != Op::Concat)) return {};
  const Padded first(a);
  const Padded second(b);
  for (int64_t axis = 0; axis < a.rank(); ++axis) {
    if (replaced(first.start, axis, 0) != replaced(second.start, axis, 0) ||
        replaced(first.inner.shape(), axis, 0) != replaced(second.inner.shape(), axis, 0)) {
      continue;
    }
    std::multimap<int64_t, Value> parts;
    first.addParts(parts, axis);
    second.addParts(parts, axis);
    if (const Value joined = parts.empty() ? Value() : joinParts(parts, axis))
      return pad(joined, replaced(first.start, axis, parts.begin()->first), Ints(a.rank(), 1), a.shape());
  }
  return {};
}

Value simplifySum(Value a, Value b) {
  if (uniformValue(b) == 0) return a;
  // Scatter a lookup's gradient straight into its table's other gradient, instead of into zeros.
  if (b.op() == Op::ScatterAdd && uniformValue(b.operand(0)) == 0) {
    return scatterAdd(a, b.operand(1), b.operand(2), b.node().attributes.integer("axis"));
  }
  return joinPads(a, b);
}

Value simplifyElementwise(const Node& node) {
  const Value a = node.operands.front();
  const Value b = node.operands.back();
  const auto withoutNeutral = [&](double neutral) {
    return uniformValue(b) == neutral ? a : uniformValue(a) == neutral ? b : Value();
  };
  switch (node.op) {
    case Op::Add: {
      const Value forward = simplifySum(a, b);
      return forward ? forward : simplifySum(b, a);
    }
    case Op::Sub: return uniformValue(b) == 0 ? a : Value();
    case Op::Mul: return withoutNeutral(1);
    case Op::Div: return uniformValue(b) == 1 ? a : Value();
    case Op::And: return a.dtype() == DType::Bool ? withoutNeutral(1) : Value();
    case Op::Pow: return expandPower(a, uniformValue(b).value_or(0));
    case Op::Select: return uniformValue(a) ? node.operands[uniformValue(a) == 0 ? 2 : 1] : Value();
    default: return {};
  }
}

Value simplifyView(const Node& node) {
  const Value x = node.operands[0];
  const Shape& shape = node.types[0].shape;
  if (uniformValue(x) && elementCount(shape) > 1) return broadcast(reshape(storageOf(x), {}), shape);
  // The builder merges a view with one of the same kind beneath it.
  if (node.op == Op::Reshape) return reshape(x, shape);
  if (node.op == Op::Broadcast) return broadcast(x, shape);
  if (node.op != Op::Transpose) return {};
  // (ab)' = b'a', which writes a transposed weight's gradient in the weight's own order.
  if (x.op() == Op::MatMul && x.rank() == 2 && x.operand(0).op() == Op::Transpose) {
    return matmul(transposeMatrix(x.operand(1)), transposeMatrix(x.operand(0)));
  }
  return transpose(x, node.attributes.ints("order"));
}

/// Looks rows up where a transposed table lies, and transposes the rows instead, which spares a copy of the table.
Value lookUpInPlace(const Node& node) {
  const Value table = node.operands[0];
  const Value indices = node.operands[1];
  if (table.op() != Op::Transpose || !isLeaf(table.operand(0).op())) return {};
  const Ints& order = table.node().attributes.ints("order");
  const int64_t axis = order[node.attributes.integer("axis")];
  Ints rowOrder;
  for (int64_t each : order) {
    const int64_t first = each <= axis ? each : each + indices.rank() - 1;
    rowOrder = joined(rowOrder, range(first, first + (each == axis ? indices.rank() : 1)));
  }
  if (node.op == Op::Gather) return transpose(gather(table.operand(0), indices, axis), rowOrder);
  const Value rows = transpose(node.operands[2], inversePermutation(rowOrder));
  return transpose(scatterAdd(table.operand(0), indices, rows, axis), order);
}

/// Folds a sum over an empty tensor, so that a replica without examples does no work.
Value sumOfNothing(const Node& node) {
  if (std::ranges::count(node.operands, 0, &Value::size) == 0) return {};
  if (node.op == Op::ScatterAdd) return node.operands[0];
  const bool isSum = node.op == Op::MatMul || node.op == Op::ReduceSum || node.op == Op::ConvWeightGrad;
  return isSum ? fullLike(node.result(), 0) : Value();
}

/// A sum of equal numbers, such as the count of a loss's terms, is a product.
Value sumOfUniform(const Node& node) {
  const std::optional<double> term = uniformValue(node.operands[0]);
  if (!term || !isFloat(node.types[0].dtype) || node.types[0].size() == 0) return {};
  const int64_t count = node.operands[0].size() / node.types[0].size();
  return fullLike(node.result(), *term * static_cast<double>(count));
}

/// A better way to compute a node's only result, or the result itself.
Value simplified(Value value) {
  const Node& node = value.node();
  Value better = sumOfNothing(node);
  if (isElementwise(node.op)) better = narrow(node);
  if (!better && node.op == Op::ReduceSum) better = sumOfUniform(node);
  if (!better) better = fold(node);
  if (!better && isElementwise(node.op)) better = simplifyElementwise(node);
  if (!better && isView(node.op)) better = simplifyView(node);
  if (!better && (node.op == Op::Gather || node.op == Op::ScatterAdd)) better = lookUpInPlace(node);
  return better ? better : value;
}

}  // namespace

Graph simplify(const Graph& graph) {
  return rewrite(
      graph, [](const Node& node) { return node.types.size() == 1 ? Values{simplified(node.result())} : Values(); });
}

}  // namespace onnxfit
