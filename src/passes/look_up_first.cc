#include <algorithm>

#include "ir/builder.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace onnxfit {
namespace {

/// Whether each slice of `x` along the axis comes from the same slice of its operands.
bool worksByRow(Value x, int64_t axis) {
  if (x.op() == Op::Reshape) return axis == 0 && x.operand(0).rank() > 0 && x.operand(0).dim(0) == x.dim(0);
  if (x.op() == Op::Dequantise) return axis + 1 < x.rank();
  return isElementwise(x.op()) || x.op() == Op::StraightThrough;
}

struct TableSources {
  bool areWeights = true;
  bool isConverted = false;  ///< Widened, dequantised or rounded.
};

void traceTable(Value x, int64_t axis, int depth, TableSources& sources) {
  constexpr int kDeepest = 10;
  if (x.op() == Op::Broadcast || storageOf(x).op() == Op::State) return;
  sources.areWeights &= depth < kDeepest && worksByRow(x, axis);
  sources.isConverted |= x.op() == Op::Cast || x.op() == Op::Dequantise || x.op() == Op::Round;
  for (const Value operand : x.node().operands) {
    if (sources.areWeights) traceTable(operand, axis, depth + 1, sources);
  }
}

Value rowsOfTable(Value x, Value indices, int64_t axis) {
  const auto shapeWith = [&](Value table, const Shape& rows) {
    return joined(joined(sublist(table.shape(), 0, axis), rows), sublist(table.shape(), axis + 1, table.rank()));
  };
  const Shape shape = shapeWith(x, indices.shape());
  if (x.op() == Op::Broadcast) {
    const Value source = x.operand(0);
    return broadcast(source.dim(axis) == 1 ? reshape(source, shapeWith(source, Shape(indices.rank(), 1)))
                                           : rowsOfTable(source, indices, axis),
                     shape);
  }
  if (!worksByRow(x, axis) || storageOf(x).op() == Op::State) return gather(x, indices, axis);
  Values operands;
  for (const Value operand : x.node().operands) operands.push_back(rowsOfTable(operand, indices, axis));
  if (x.op() == Op::Reshape) return reshape(operands[0], shape);
  return apply(x.op(), operands, x.node().attributes, {{x.dtype(), shape}});
}

}  // namespace

Graph lookUpFirst(const Graph& graph) {
  return rewrite(graph, [](const Node& node) {
    if (node.op != Op::Gather || node.types[0].size() == 0) return Values();
    const int64_t axis = node.attributes.integer("axis");
    TableSources sources;
    traceTable(node.operands[0], axis, 0, sources);
    if (!sources.areWeights || !sources.isConverted) return Values();
    return Values{rowsOfTable(node.operands[0], node.operands[1], axis)};
  });
}

}  // namespace onnxfit
