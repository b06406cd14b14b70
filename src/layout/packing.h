#pragma once

#include <optional>

#include "ir/graph.h"
#include "layout/region.h"

namespace onnxfit {

/// An order in memory for one box of a tensor's elements. A position along an axis is written in one or more digits,
/// and memory counts through all the digits in the order given, the last fastest. So a transpose is a digit for each
/// axis, and blocks of 16 channels are two digits for that axis.
class Packing {
 public:
  struct Digit {
    int64_t axis;
    int64_t size;
    int64_t step;  ///< Along the axis.
    bool isReversed = false;

    bool operator==(const Digit&) const = default;
  };

  /// The digits of each axis must count through the box exactly once.
  Packing(Box box, const std::vector<Digit>& digits);
  /// With the axes in this order, outermost first.
  static Packing inOrder(const Box& box, const Ints& order);
  static Packing rowMajor(const Box& box) { return inOrder(box, range(0, box.rank())); }

  const Box& box() const { return box_; }
  const std::vector<Digit>& digits() const { return digits_; }
  bool isRowMajor() const { return *this == rowMajor(box_); }

  /// The box's shape with an axis for each digit, and the order of those axes in memory.
  Shape digitShape() const;
  Ints digitOrder() const;
  /// The shape of a row-major tensor that holds the box in this order.
  Shape packedShape() const { return permuted(digitShape(), digitOrder()); }
  /// Views from the box to a tensor of `packedShape`, and back.
  Value pack(Value box) const;
  Value unpack(Value packed) const;

  /// The same order of axes for a part of the box. An axis that is cut loses its blocks.
  Packing restrictedTo(const Box& part) const;
  /// The same order of the same elements in a tensor of another shape, if they make a box there.
  std::optional<Packing> reshaped(const Shape& from, const Shape& to) const;

  bool operator==(const Packing&) const = default;

 private:
  Box box_;
  std::vector<Digit> digits_;  // None of size 1, and no neighbours that could be one.
};

/// The axes from the outermost in: "1 0" is a transposed matrix, "0 1 0:16" has blocks of 16 rows, "-0" runs backwards.
std::string toString(const Packing& packing);

}  // namespace onnxfit
