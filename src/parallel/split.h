#pragma once

#include <optional>

#include "ir/collective.h"

namespace onnxfit {

/// A tensor divided among devices along one axis. That axis runs over [outer, units, inner], so that a batch of
/// examples, or a layer's heads, can still be followed after a reshape has merged it with its neighbours.
struct Split {
  int64_t axis = 0;
  int64_t outer = 1;
  int64_t inner = 1;
  Ints bounds;  ///< Device i has the units from bounds[i] up to bounds[i + 1], which may be none.
  /// In place of `inner`, if that differs from one outer run to the next, as in a fused QKV with grouped queries.
  Ints unequalInners;

  /// Parts that differ by one unit at most, the larger ones first.
  static Split balanced(int64_t units, int64_t devices);

  int64_t devices() const { return std::ssize(bounds) - 1; }
  int64_t units() const { return bounds.back(); }
  int64_t unitsOf(int64_t device) const { return bounds[device + 1] - bounds[device]; }
  bool isEven() const;
  /// The size of a unit in each outer run.
  Ints inners() const { return unequalInners.empty() ? Ints(outer, inner) : unequalInners; }
  /// The positions along the axis that one unit covers, in all outer runs together.
  int64_t unitLength() const;
  /// Where a device's part lies along the axis, for each run.
  std::vector<Chunk> stretchesOf(int64_t device) const;

  Split along(int64_t otherAxis) const { return {otherAxis, outer, inner, bounds, unequalInners}; }
  Split withInners(const Ints& sizes) const;
  /// This split's units on an axis of another length, if they divide that length.
  std::optional<Split> stretchedTo(int64_t length) const;
  /// The split that gives each device the same elements after a reshape, unless the reshape cuts through the units.
  std::optional<Split> reshaped(const Shape& from, const Shape& to) const;

  Shape partShape(const Shape& whole, int64_t device) const;
  Value takePart(Value whole, int64_t device) const;
  Tensor takePart(const Tensor& whole, int64_t device) const;
  void putPart(Tensor& whole, const Tensor& part, int64_t device) const;
  /// The whole tensor, with zeros for the other devices' parts.
  Value padPart(Value part, const Shape& whole, int64_t device) const;
  /// The whole tensor, from even parts that lie one after the other.
  Value joinParts(Value parts, const Shape& whole) const;

  bool operator==(const Split&) const = default;
};

}  // namespace onnxfit
