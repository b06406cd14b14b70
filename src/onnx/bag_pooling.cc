#include "onnx/bag_pooling.h"

#include <limits>

#include "base/error.h"
#include "ir/builder.h"
#include "onnx/expect.h"

namespace onnxfit::onnx {
namespace {

using Pooling = BagLoop::Pooling;

Value checkedWithin(Value numbers, int64_t lowest, int64_t highest, const std::string& noun) {
  return apply(Op::CheckIndex, {numbers}, {{"low", lowest}, {"high", highest + 1}, {"noun", noun}});
}

/// The number of rows before the first bag, and then in each bag. Offsets must rise, and end with the rows.
Value gapsBetween(Value offsets, int64_t rows) {
  const Value starts = sliceAxis(offsets, 0, 0, offsets.size() - 1);
  const Value last = checkedWithin(sliceAxis(offsets, 0, starts.size(), 1), rows, rows, "last offset");
  const Value zero = constant(offsets.graph(), Ints{0});
  return checkedWithin(concat({starts, last}, 0) - concat({zero, starts}, 0), 0, rows, "bag size");
}

/// Rows before the first bag get -1, which a scatter passes over.
Value bagOfEachRow(Value gaps, int64_t rows) {
  const Value none = full(gaps.graph(), {DType::F32, {rows}}, 0);
  const Value bagsStarting = scatterAdd(none, cumSum(gaps, 0), full(gaps.graph(), {DType::F32, gaps.shape()}, 1), 0);
  return cumSum(cast(bagsStarting, DType::I64), 0) - 1.0;
}

/// Keeps the rows that are in no bag from being looked up, since a sparse update would count a lookup as a use.
Value lookedUpOnlyIn(Value bags, Value rows, int mostFactors = 8) {
  if (rows.op() == Op::Mul && mostFactors > 0) {
    return lookedUpOnlyIn(bags, rows.operand(0), mostFactors - 1) *
           lookedUpOnlyIn(bags, rows.operand(1), mostFactors - 1);
  }
  if (rows.op() != Op::Gather || rows.node().attributes.integer("axis") != 0 ||
      rows.operand(1).shape() != bags.shape()) {
    return rows;
  }
  return rows.graph().addLike(rows.node(), {rows.operand(0), select(less(bags, 0.0), -1.0, rows.operand(1))}).result();
}

/// `isPadding`, if given, marks rows that belong to no bag.
Value pool(Pooling pooling, Value rows, Value offsets, Value isPadding) {
  const int64_t count = offsets.size() - 1;
  const Value gaps = gapsBetween(offsets, rows.dim(0));
  Value bags = bagOfEachRow(gaps, rows.dim(0));
  Value sizes = sliceAxis(gaps, 0, 1, count);
  if (isPadding) {
    bags = select(withShape(isPadding, bags.shape(), "the list of ids"), -1.0, bags);
    const Value ones = full(rows.graph(), {DType::F32, bags.shape()}, 1);
    sizes = scatterAdd(full(rows.graph(), {DType::F32, {count}}, 0), bags, ones, 0);
  }
  rows = lookedUpOnlyIn(bags, rows);
  const Value zeros = full(rows.graph(), {rows.dtype(), replaced(rows.shape(), 0, count)}, 0);
  sizes = reshape(sizes, replaced(Shape(rows.rank(), 1), 0, count));
  if (pooling == Pooling::Max) {
    const Value lowest = fullLike(zeros, -std::numeric_limits<double>::infinity());
    return select(equal(sizes, 0.0), zeros, scatter(lowest, bags, rows, 0, "max"));
  }
  const Value sums = scatterAdd(zeros, bags, rows, 0);
  return pooling == Pooling::Sum ? sums : sums / cast(maximum(sizes, 1.0), rows.dtype());
}

}  // namespace

Items lowerBagLoop(const BagLoop& loop, int64_t count, const std::function<Value(const std::string&)>& tensorNamed) {
  const Value offsets = cast(tensorNamed(loop.offsets), DType::I64);
  if (offsets.rank() != 1 || count < 0 || count >= offsets.size()) {
    reject("offsets of shape {} cannot bound {} bags", toString(offsets.shape()), count);
  }
  Value rows = tensorNamed(loop.rows);
  if (!loop.indices.empty()) rows = gather(rows, wrapIndices(tensorNamed(loop.indices), rows.dim(0)), 0);
  if (!loop.weights.empty()) rows = rows * unsqueeze(tensorNamed(loop.weights), 1);
  Value isPadding;
  if (loop.padding) {
    const Value ids = tensorNamed(loop.padding->ids);
    const Value wrapped = select(less(ids, 0.0), ids + tensorNamed(loop.padding->tableSize), ids);
    isPadding = equal(wrapped, tensorNamed(loop.padding->index));
  }
  const Value bags = pool(loop.pooling, rows, sliceAxis(offsets, 0, 0, count + 1), isPadding);
  if (!loop.sequenceOutput) return {{bags}};
  Items results(2, {full(bags.graph(), {DType::I64, {}}, static_cast<double>(count))});
  results[*loop.sequenceOutput] = {.sequence = Values{bags}};
  return results;
}

}  // namespace onnxfit::onnx
