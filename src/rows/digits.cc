#include "rows/digits.h"

#include <algorithm>

#include "ir/builder.h"
#include "parallel/axis_rules.h"

namespace onnxfit {
namespace {

std::optional<std::vector<Digit>> follow(const Node& node, Digit digit) {
  std::vector<Digit> digits(node.operands.size());
  if (digit.isAbsent()) return digits;
  const Shape& shape = node.types[0].shape;
  const std::optional<int64_t> axis = digit.axisIn(shape);
  if (!axis) return std::nullopt;
  if (node.op == Op::Reshape)
    return digit.axisIn(node.operands[0].shape()) ? std::optional(std::vector{digit}) : std::nullopt;

  const std::vector<AxisRule> rules = axisRules(node);
  const auto rule = std::ranges::find(rules, *axis, [](const AxisRule& each) { return each.results[0]; });
  if (rule == rules.end()) return std::nullopt;
  const int64_t unit = digit.stride / elementCount(shape, *axis + 1, std::ssize(shape));
  for (size_t i = 0; i < digits.size(); ++i) {
    const Value operand = node.operands[i];
    const int64_t own = rule->operands[i];
    if (own == AxisRule::kWhole) continue;
    if (own < 0 || operand.size() == 0 || operand.dim(own) != shape[*axis]) return std::nullopt;
    digits[i] = {unit * elementCount(operand.shape(), own + 1, operand.rank()), digit.size};
  }
  return digits;
}

/// A shape that gives both digits an axis of their own, and the order that puts those in front.
std::pair<Shape, Ints> withDigitsApart(const RowAxes& axes, int64_t size) {
  const bool isSequenceFirst = axes.sequence.isAbsent() || axes.sequence.stride > axes.position.stride;
  Digit outer = isSequenceFirst ? axes.sequence : axes.position;
  Digit inner = isSequenceFirst ? axes.position : axes.sequence;
  if (outer.isAbsent()) outer.stride = size;
  if (inner.isAbsent()) inner.stride = outer.stride;
  const Shape shape = {size / (outer.stride * outer.size), outer.size, outer.stride / (inner.stride * inner.size),
                       inner.size, inner.stride};
  // A transposition that moves no element would still keep reshapes from merging.
  if (isSequenceFirst && shape[0] == 1 && shape[2] == 1) return {shape, range(0, 5)};
  return {shape, isSequenceFirst ? Ints{1, 3, 0, 2, 4} : Ints{3, 1, 0, 2, 4}};
}

}  // namespace

std::optional<int64_t> Digit::axisIn(const Shape& shape) const {
  int64_t inner = 1;
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0 && !isAbsent() && inner > 0 && stride % inner == 0; --axis) {
    inner *= shape[axis];
    if (inner > 0 && inner % (stride * size) == 0) return axis;
  }
  return std::nullopt;
}

Digit Digit::after(Digit resized, int64_t newSize) const {
  if (*this == resized) return of(stride, newSize);
  return stride > resized.stride ? Digit{stride / resized.size * newSize, size} : *this;
}

RowAxes RowAxes::resized(const Shape& grid) const {
  const auto both = [&](Digit digit) {
    if (digit.isAbsent()) return digit;
    if (!position.isAbsent()) digit = digit.after(position, grid[1]);
    return sequence.isAbsent()
               ? digit
               : digit.after(position.isAbsent() ? sequence : sequence.after(position, grid[1]), grid[0]);
  };
  return {both(sequence), both(position)};
}

Shape RowAxes::resize(Shape shape, const Shape& grid) const {
  const Shape before = shape;
  for (const auto& [digit, size] : {std::pair(sequence, grid[0]), {position, grid[1]}}) {
    if (const auto axis = digit.axisIn(before)) shape[*axis] = shape[*axis] / digit.size * size;
  }
  return shape;
}

std::optional<std::vector<RowAxes>> followRows(const Node& node, const RowAxes& result) {
  const auto sequences = follow(node, result.sequence);
  const auto positions = sequences ? follow(node, result.position) : std::nullopt;
  if (!sequences || !positions) return std::nullopt;
  std::vector<RowAxes> axes;
  for (size_t i = 0; i < node.operands.size(); ++i) axes.push_back({(*sequences)[i], (*positions)[i]});
  return axes;
}

Value asRows(Value x, const RowAxes& axes) {
  const auto [apart, order] = withDigitsApart(axes, x.size());
  const int64_t rows = elementCount(axes.grid());
  return reshape(transpose(reshape(x, apart), order), {rows, x.size() / rows});
}

Value fromRows(Value rows, const RowAxes& axes, const Shape& shape) {
  const auto [apart, order] = withDigitsApart(axes, rows.size());
  return reshape(transpose(reshape(rows, permuted(apart, order)), inversePermutation(order)), shape);
}

}  // namespace onnxfit
