// Following the sequences of a batch, and their positions, through a graph.
#pragma once

#include <compare>
#include <optional>

#include "ir/graph.h"

namespace onnxfit {

/// One digit of an element's row-major index, which is `index / stride % size`. Unlike an axis, it stays the same
/// through a reshape. A digit of size 1 is absent.
struct Digit {
  int64_t stride = 0;
  int64_t size = 1;

  static Digit of(int64_t stride, int64_t size) { return size == 1 ? Digit() : Digit{stride, size}; }
  static Digit ofAxis(const Shape& shape, int64_t axis) {
    return of(elementCount(shape, axis + 1, std::ssize(shape)), shape[axis]);
  }
  auto operator<=>(const Digit&) const = default;

  bool isAbsent() const { return size == 1; }
  /// The axis that it lies within, if it is not absent and no axis cuts through it.
  std::optional<int64_t> axisIn(const Shape& shape) const;
  /// The same digit, once another one has been given a new size.
  Digit after(Digit resized, int64_t newSize) const;
};

/// The digits that say which row an element belongs to. A row is all that a tensor has of one position of one sequence.
struct RowAxes {
  Digit sequence;
  Digit position;

  bool operator==(const RowAxes&) const = default;
  Shape grid() const { return {sequence.size, position.size}; }
  /// These digits with the sizes of another grid.
  RowAxes resized(const Shape& grid) const;
  /// The shape that a tensor then has.
  Shape resize(Shape shape, const Shape& grid) const;
};

/// Each operand's digits, if every row of the node's first result can be computed on its own. An operand that a digit
/// is absent from is needed whole along it.
std::optional<std::vector<RowAxes>> followRows(const Node& node, const RowAxes& result);

/// `x` as a matrix of its rows, by sequence and then by position.
Value asRows(Value x, const RowAxes& axes);
/// The inverse.
Value fromRows(Value rows, const RowAxes& axes, const Shape& shape);

}  // namespace onnxfit
