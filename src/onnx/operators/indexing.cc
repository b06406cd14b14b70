// Operators that read or write elements by index. They become a gather or a scatter along one axis.
#include <algorithm>

#include "onnx/expect.h"
#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

/// The flat position in `data` of each element that `indices`, which are not negative, pick along `axis`.
Value elementPositions(Value data, Value indices, int64_t axis) {
  if (indices.rank() != data.rank()) reject("data and indices must have the same rank");
  const Ints strides = rowMajorStrides(data.shape());
  Value others = full(data.graph(), {DType::I64, {}}, 0);
  for (int64_t other = 0; other < data.rank(); ++other) {
    if (other == axis) continue;
    if (indices.dim(other) > data.dim(other)) reject("the indices are larger than the data on axis {}", other);
    others = others + iota(data.graph(), indices.shape(), other) * static_cast<double>(strides[other]);
  }
  return indices * static_cast<double>(strides[axis]) + others;
}

/// The row of `flatten(data, batchRank + tuple length)` that each tuple along the last axis of `indices` names.
Value tupleRows(Value data, Value indices, int64_t batchRank) {
  if (batchRank < 0 || batchRank >= indices.rank() || batchRank + indices.dim(-1) > data.rank()) {
    reject("the indices {} do not fit the data {}", toString(indices.shape()), toString(data.shape()));
  }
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

Value takeAlong(Value data, Value indices, int64_t axis) {
  // Attention with relative positions takes scores in this way. As a primitive, it is known to keep their rows apart.
  const bool keepsRows = data.rank() > 2 && axis == data.rank() - 1 && indices.rank() == data.rank() &&
                         replaced(indices.shape(), axis, data.dim(axis)) == data.shape();
  if (keepsRows) return apply(Op::GatherAlong, {data, indices});
  return gather(reshape(data, {data.size()}), elementPositions(data, indices, axis), 0);
}

/// Makes an error about an index name the table that it was looked up in.
void creditTable(const OnnxNode& node) {
  if (node.input(0).op() != Op::State) return;
  node.graph().setOrigin(fmt::format("\"{}\" ({})", node.record().inputs[0], node.record().describe()));
}

Value gatherOperator(const OnnxNode& node) {
  const Value data = node.input(0);
  const Value indices = node.input(1);
  const int64_t axis = node.axis(0);
  // One fixed index is a view, which copies nothing.
  if (indices.op() == Op::Constant && indices.rank() == 0) {
    return squeeze(sliceAxis(data, axis, node.known(wrapIndices(indices, data.dim(axis))).integer(0), 1), axis);
  }
  creditTable(node);
  return gather(data, wrapIndices(indices, data.dim(axis)), axis);
}

/// As int64, with -1 for those outside [0, size).
Value indicesOrNone(Value indices, int64_t size) {
  if (!isInteger(indices.dtype())) reject("indices must be integers, but are {}", nameOf(indices.dtype()));
  indices = cast(indices, DType::I64);
  return select(lessEqual(0.0, indices) & less(indices, static_cast<double>(size)), indices, -1.0);
}

/// The attributes of a Gather. `__available_memory` is a share of the most that a kernel would take.
Attributes lookupAlong(const OnnxNode& node, int64_t axis) {
  constexpr double kMostScratchBytes = 64 << 20;
  if (!node.has("__available_memory")) return {{"axis", axis}};
  const double share = node.real("__available_memory", 1);
  if (!(share >= 0 && share <= 1)) reject("__available_memory must be from 0 to 1, not {}", share);
  return {{"axis", axis}, {"scratch", static_cast<int64_t>(share * kMostScratchBytes)}};
}

/// out[g] = take(data[g], indices[g], axis - 1), as one lookup in all the groups' rows.
Value groupedGather(const OnnxNode& node, bool zeroes) {
  const Value data = node.input(0);
  const int64_t axis = node.axis(0);
  const int64_t groups = node.integer("group_size", 1);
  const int64_t size = data.dim(axis);
  creditTable(node);
  Value indices = zeroes ? indicesOrNone(node.input(1), size) : wrapIndices(node.input(1), size);
  if (groups == 1) return apply(Op::Gather, {data, indices}, lookupAlong(node, axis));
  if (groups < 1) reject("group_size must be at least 1, not {}", groups);
  if (axis == 0) reject("axis 0 holds the {} groups, so it cannot be looked up in", groups);
  if (data.dim(0) != groups || indices.rank() == 0 || indices.dim(0) != groups) {
    reject("data {} and indices {} must both start with the group_size, {}", toString(data.shape()),
           toString(indices.shape()), groups);
  }
  const Shape before = sublist(data.shape(), 0, axis);
  const Shape perGroup = sublist(indices.shape(), 1, indices.rank());
  const int64_t blocks = elementCount(before);
  const Value block = reshape(iota(node.graph(), {blocks}, 0), joined(before, Shape(perGroup.size(), 1)));
  indices = reshape(indices, joined(replaced(Shape(axis, 1), 0, groups), perGroup));
  const Value rows = select(less(indices, 0.0), -1.0, block * static_cast<double>(size) + indices);
  const Value table = reshape(data, joined({blocks * size}, sublist(data.shape(), axis + 1, data.rank())));
  return apply(Op::Gather, {table, rows}, lookupAlong(node, 0));
}

Value graphcoreGather(const OnnxNode& node) { return groupedGather(node, /*zeroes=*/false); }
Value onnxfitGather(const OnnxNode& node) { return groupedGather(node, node.flag("zero_out_of_range")); }

Value gatherElements(const OnnxNode& node) {
  const Value data = node.input(0);
  return takeAlong(data, wrapIndices(node.input(1), data.dim(node.axis(0))), node.axis(0));
}

Value gatherND(const OnnxNode& node) {
  const Value data = node.input(0);
  const Value rows = tupleRows(data, node.input(1), node.integer("batch_dims", 0));
  const int64_t indexed = node.integer("batch_dims", 0) + node.input(1).dim(-1);
  return reshape(gather(flatten(data, indexed), rows, 0),
                 joined(rows.shape(), sublist(data.shape(), indexed, data.rank())));
}

/// The mean of each row of `base` and the updates that land on it. That of integers rounds down.
Value scatterMean(Value base, Value rows, Value updates) {
  const DType dtype = isFloat(base.dtype()) ? base.dtype() : DType::I64;
  const auto ones = [&](const Shape& shape) { return full(base.graph(), {dtype, shape}, 1); };
  const Value sums = scatterAdd(cast(base, dtype), rows, cast(updates, dtype), 0);
  const Value counts = reshape(scatterAdd(ones({base.dim(0)}), rows, ones(rows.shape()), 0),
                               replaced(Shape(base.rank(), 1), 0, base.dim(0)));
  if (isFloat(dtype)) return sums / counts;
  return cast(select(less(sums, 0.0), sums - counts + 1.0, sums) / counts, base.dtype());
}

/// Scatters along the first axis, by the node's reduction.
Value scatterRows(const OnnxNode& node, Value base, Value rows, Value updates) {
  const std::string reduction = node.text("reduction", "none");
  if (reduction == "add") return scatterAdd(base, rows, updates, 0);
  if (reduction == "mean") return scatterMean(base, rows, updates);
  if (reduction == "none") return scatter(base, rows, updates, 0, "last");
  if (reduction != "mul" && reduction != "max" && reduction != "min")
    reject("reduction \"{}\" is not known", reduction);
  return scatter(base, rows, updates, 0, reduction);
}

Value scatterElements(const OnnxNode& node) {
  const Value data = node.input(0);
  const Value positions = elementPositions(data, wrapIndices(node.input(1), data.dim(node.axis(0))), node.axis(0));
  return reshape(scatterRows(node, reshape(data, {data.size()}), positions, node.input(2)), data.shape());
}

/// Whether `indices` name every element of `shape` in order, as one broadcast range for each axis.
bool isWholeGrid(const OnnxNode& node, Value indices, const Shape& shape) {
  const int64_t rank = std::ssize(shape);
  if (indices.op() != Op::Concat || indices.shape() != joined(shape, {rank}) || !node.isConstant(indices) ||
      indices.node().attributes.integer("axis") != rank || std::ssize(indices.node().operands) != rank) {
    return false;
  }
  return std::ranges::all_of(range(0, rank), [&](int64_t axis) {
    if (indices.operand(axis).dim(-1) != 1) return false;
    Value line = reshape(indices.operand(axis), shape);
    if (line.op() == Op::Broadcast) line = line.operand(0);
    return line.shape() == replaced(Shape(rank, 1), axis, shape[axis]) &&
           node.known(line).integers() == range(0, shape[axis]);
  });
}

Value scatterND(const OnnxNode& node) {
  const Value data = node.input(0);
  // This is how `mask[:, :, :, :length] = ...` is exported. Its indices would be eight times the size of the mask.
  if (node.text("reduction", "none") == "none" && node.input(2).type() == data.type() &&
      isWholeGrid(node, node.input(1), data.shape())) {
    return node.input(2);
  }
  const Value rows = tupleRows(data, node.input(1), 0);
  const int64_t indexed = node.input(1).dim(-1);
  const Shape row = sublist(data.shape(), indexed, data.rank());
  const Value base = reshape(data, joined({elementCount(data.shape(), 0, indexed)}, row));
  return reshape(scatterRows(node, base, rows, node.input(2)), data.shape());
}

/// Writes a run of positions into each example's cache.
Value tensorScatter(const OnnxNode& node) {
  const Value cache = node.input(0);
  const Value update = node.input(1);
  const int64_t axis = node.axis(-2);
  const int64_t capacity = cache.dim(axis);
  if (axis == 0 || update.rank() != cache.rank() || replaced(update.shape(), axis, capacity) != cache.shape() ||
      update.dim(axis) > capacity) {
    reject("the update {} does not fit axis {} of the cache {}", toString(update.shape()), axis,
           toString(cache.shape()));
  }
  const std::string mode = node.text("mode", "linear");
  if (mode != "linear" && mode != "circular") reject("mode \"{}\" is not known", mode);
  const Shape shape = {cache.dim(0), elementCount(cache.shape(), 1, axis), update.dim(axis)};
  Value position = iota(node.graph(), shape, 2);
  if (node.hasInput(2)) position = position + reshape(cast(node.input(2), DType::I64), {shape[0], 1, 1});
  if (mode == "circular")
    position = wrapIndices(elementwise(Op::Rem, position, static_cast<double>(capacity)), capacity);
  const Value line = reshape(iota(node.graph(), {shape[0] * shape[1]}, 0), {shape[0], shape[1], 1});
  const Value rows = line * static_cast<double>(capacity) + indicesBelow(position, capacity);
  return reshape(scatter(flatten(cache, axis + 1), reshape(rows, {rows.size()}), flatten(update, axis + 1), 0, "last"),
                 cache.shape());
}

Value reverseSequence(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t timeAxis = node.integer("time_axis", 0);
  const int64_t batchAxis = node.integer("batch_axis", 1);
  if ((timeAxis != 0 && timeAxis != 1) || batchAxis != 1 - timeAxis)
    reject("time_axis and batch_axis must be 0 and 1, in either order");
  const Shape shape = {x.dim(0), x.dim(1)};
  const Value length = reshape(indicesBelow(node.input(1), shape[timeAxis] + 1), replaced(shape, timeAxis, 1));
  const Value time = iota(node.graph(), shape, timeAxis);
  const Value source = select(less(time, length), length - 1.0 - time, time);
  return reshape(gather(flatten(x, 2), elementPositions(source, source, timeAxis), 0), x.shape());
}

/// An index outside [-depth, depth) selects nothing.
Value oneHot(const OnnxNode& node) {
  const int64_t axis = wrapAxis(node.integer("axis", -1), node.input(0).rank() + 1);
  const int64_t depth = node.knownScalar(1).integer(0);
  if (depth < 1 || depth > INT32_MAX) reject("the depth must be a positive 32-bit number, but is {}", depth);
  const Value index = unsqueeze(cast(node.input(0), DType::I64), axis);
  const Value wrapped = select(less(index, 0.0), index + static_cast<double>(depth), index);
  const Value offAndOn = reshape(node.input(2), {2});
  return select(equal(wrapped, iota(node.graph(), replaced(index.shape(), axis, depth), axis)),
                sliceAxis(offAndOn, 0, 1, 1), sliceAxis(offAndOn, 0, 0, 1));
}

Values topK(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t axis = node.axis(-1);
  const int64_t k = node.has("k") ? node.integer("k") : node.knownScalar(1).integer(0);
  if (k < 0 || k > x.dim(axis)) reject("cannot take {} elements from an axis of size {}", k, x.dim(axis));
  node.ignore({"sorted"});  // Unsorted results may come in any order, so also in sorted order.
  const bool largest = node.flag("largest", true);
  const Value indices = k == 1 && largest ? argMax(x, axis) : sliceAxis(argSort(x, axis, largest), axis, 0, k);
  return {takeAlong(x, indices, axis), indices};
}

}  // namespace

Operators indexingOperators() {
  return {
      {"Gather", gatherOperator, "w-"},
      {"GatherElements", gatherElements, "w-"},
      {"GatherND", gatherND, "w-"},
      {"OneHot", oneHot, "-"},
      {"ReverseSequence", reverseSequence, "p-"},
      {"Scatter", scatterElements, "d-d"},
      {"ScatterElements", scatterElements, "d-d"},
      {"ScatterND", scatterND, "d-d"},
      {"TensorScatter", tensorScatter, "dd-"},
      {"TopK", topK, "d-"},
      {"ai.graphcore.GroupedGather", graphcoreGather, "w-"},
      {"ai.onnxfit.Gather", onnxfitGather, "w-"},
  };
}

}  // namespace onnxfit::onnx
