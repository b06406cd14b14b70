// Operators that pick elements by index. All of them become a Gather along one axis.
#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

/// The flat position in `data` of each element that `indices` picks along `axis`.
Value elementPositions(Value data, Value indices, int64_t axis) {
  if (indices.rank() != data.rank()) reject("data and indices must have the same rank");
  const Ints strides = rowMajorStrides(data.shape());
  Value others = full(data.graph(), {DType::I64, {}}, 0);
  for (int64_t other = 0; other < data.rank(); ++other) {
    if (other == axis) continue;
    if (indices.dim(other) > data.dim(other)) reject("the indices are larger than the data on axis {}", other);
    others = others + iota(data.graph(), indices.shape(), other) * static_cast<double>(strides[other]);
  }
  return wrapIndices(indices, data.dim(axis)) * static_cast<double>(strides[axis]) + others;
}

/// The row of `flatten(data, batchRank + tuple length)` that each tuple along the last axis of `indices` names.
Value tupleRows(Value data, Value indices, int64_t batchRank) {
  const Shape shape = sublist(indices.shape(), 0, indices.rank() - 1);
  const Shape batch = sublist(data.shape(), 0, batchRank);
  if (sublist(shape, 0, batchRank) != batch) reject("data and indices must agree on the batch axes");
  Value rows = reshape(iota(data.graph(), {elementCount(batch)}, 0), joined(batch, Shape(shape.size() - batchRank, 1)));
  for (int64_t i = 0; i < indices.dim(-1); ++i) {
    const int64_t size = data.dim(batchRank + i);
    rows = rows * static_cast<double>(size) +
           wrapIndices(reshape(sliceAxis(indices, indices.rank() - 1, i, 1), shape), size);
  }
  return broadcast(rows, shape);
}

Value gatherOperator(const OnnxNode& node) {
  const Value data = node.input(0);
  const Value indices = node.input(1);
  const int64_t axis = node.axis(0);
  // One fixed index is a view, which copies nothing.
  if (indices.op() == Op::Constant && indices.rank() == 0) {
    return squeeze(sliceAxis(data, axis, node.known(wrapIndices(indices, data.dim(axis))).integer(0), 1), axis);
  }
  if (data.op() == Op::State) {
    node.graph().setOrigin(fmt::format("\"{}\" ({})", node.record().inputs[0], node.record().describe()));
  }
  return gather(data, wrapIndices(indices, data.dim(axis)), axis);
}

Value gatherElements(const OnnxNode& node) {
  const Value data = node.input(0);
  return gather(reshape(data, {data.size()}), elementPositions(data, node.input(1), node.axis(0)), 0);
}

Value gatherND(const OnnxNode& node) {
  const Value data = node.input(0);
  const Value rows = tupleRows(data, node.input(1), node.integer("batch_dims", 0));
  const int64_t indexed = node.integer("batch_dims", 0) + node.input(1).dim(-1);
  return reshape(gather(flatten(data, indexed), rows, 0),
                 joined(rows.shape(), sublist(data.shape(), indexed, data.rank())));
}

}  // namespace

Operators indexingOperators() {
  return {
      {"Gather", gatherOperator, "w-"},
      {"GatherElements", gatherElements, "w-"},
      {"GatherND", gatherND, "w-"},
  };
}

}  // namespace onnxfit::onnx
