// The nodes at which a row stops mattering, because of values that the batch alone determines. The functions here add
// nodes that compute those values.
#pragma once

#include "parallel/dependence.h"
#include "rows/digits.h"

namespace onnxfit {

/// A key is hidden if its mask is this low, and another key's is at least kLeastShown. Its weight is then 0, also in
/// float64, unless the scores themselves are thousands apart.
inline constexpr double kMostHidden = -5000;
inline constexpr double kLeastShown = -1000;

/// The rows of one operand that a node reads.
struct RowsRead {
  size_t operand;
  RowAxes axes;
  Value flags;                   ///< Bools in the grid's shape.
  bool isZeroElsewhere = false;  ///< The result has the same axes, and is 0 in the other rows.
};

class Hiding {
 public:
  Hiding(const Dependence& dependence, int64_t sequences) : dependence_(dependence), sequences_(sequences) {}

  /// For a product with a mask, a choice by one, and a slice or a lookup of some positions.
  std::optional<RowsRead> rowsReadBy(const Node& node) const;
  /// The term of some scores that is known ahead, with an axis of size 1 wherever it repeats. Null if there is none.
  Value maskIn(Value scores, int depth = 0) const;

 private:
  std::optional<RowsRead> underMask(const Node& node, size_t operand, Value mask, bool readsZeros) const;
  std::optional<RowsRead> sliced(const Node& slice) const;
  std::optional<RowsRead> lookedUp(const Node& lookup) const;
  std::optional<RowAxes> withSequences(const Shape& shape, int64_t positionAxis) const;

  const Dependence& dependence_;
  int64_t sequences_;
};

/// The softmax whose zeros are zeros of `weights` too, if any.
const Node* softmaxBehind(Value weights, int depth = 0);

}  // namespace onnxfit
