#include "passes/passes.h"

#include <algorithm>

#include "ir/barrier.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

bool liesAsWritten(Value x) { return !isView(x.op()) || (isBarrier(x) && !isView(x.operand(0).op())); }

/// Whether `x` is a computed matrix whose rows have been split over several axes.
bool isSplitMatrix(Value x) {
  if (x.op() != Op::Reshape || x.rank() < 3) return false;
  const Value matrix = x.operand(0);
  return matrix.rank() == 2 && matrix.dim(1) == x.dim(-1) && liesAsWritten(matrix) && !isLeaf(matrix.op());
}

/// `x` with all but its last axis merged, if that needs no copy.
Value asMatrix(Value x) {
  const Value source = x.op() == Op::Reshape ? x.operand(0) : x;
  const int64_t last = x.rank() - 1;
  if (liesAsWritten(source)) return flatten(x, last);
  if (x.op() != Op::Broadcast) return {};
  const Value narrow = flatten(x.operand(0), last);
  const int64_t rows = elementCount(x.shape(), 0, last);
  return narrow.dim(0) == 1 || narrow.dim(0) == rows ? broadcast(narrow, {rows, x.dim(last)}) : Value();
}

Value sink(const Node& node) {
  if (std::ranges::none_of(node.operands, isSplitMatrix)) return {};
  if (isBarrier(node.result())) return behindBarrier(node.operands[0].operand(0));
  if (node.op == Op::ReduceSum) {
    const Value x = node.operands[0];
    const Ints& axes = node.attributes.ints("axes");
    if (axes == Ints{x.rank() - 1}) return sum(x.operand(0), {1});
    return node.types[0].size() == x.dim(-1) && !contains(axes, x.rank() - 1) ? sum(x.operand(0), {0}) : Value();
  }
  if (!isElementwise(node.op)) return {};
  Values matrices;
  for (Value operand : node.operands) {
    matrices.push_back(asMatrix(operand));
    if (!matrices.back()) return {};
  }
  return apply(node.op, matrices, node.attributes, node.types);
}

}  // namespace

Graph sinkReshapes(const Graph& graph) {
  return rewrite(graph, [](const Node& node) {
    if (node.op == Op::Reshape) return Values{reshape(node.operands[0], node.types[0].shape)};
    const Value matrix = sink(node);
    return matrix ? Values{reshape(matrix, node.types[0].shape)} : Values();
  });
}

}  // namespace onnxfit
