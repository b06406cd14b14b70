#pragma once

#include <optional>

#include "ir/graph.h"

namespace onnxfit {

/// Where a value's elements lie: in the memory of `storage`, at `offset + dot(index, strides)`.
struct View {
  Value storage;
  Ints strides;
  int64_t offset = 0;
  /// Set if no strides fit the value's own shape. They are then those of the value reshaped to this one.
  std::optional<Shape> blockedShape;
};

/// The view that a Reshape, Transpose, Broadcast or Slice makes of its operand's.
View viewThrough(const Node& node, const View& operand);
/// A blocked view passes only a Reshape, or a Transpose that keeps its blocks whole.
bool canViewThrough(Op op, const Shape& shape, const View& operand);

/// The view of a value of shape `from` as one of shape `to`.
View reshapedView(const View& view, const Shape& from, const Shape& to);

/// Whether two sets of strides address a tensor of this shape alike.
bool sameStrides(const Shape& shape, const Ints& a, const Ints& b);

/// The axes from the largest stride to the smallest.
Ints memoryOrder(const Ints& strides);

/// N, spatial..., C
Ints channelsLastOrder(int64_t rank);

}  // namespace onnxfit
