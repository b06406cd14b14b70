#pragma once

#include <optional>

#include "ir/graph.h"

namespace onnxfit {

/// Where a value's elements lie: in the memory of `storage`, at `offset + dot(index, strides)`.
struct View {
  Value storage;
  Ints strides;
  int64_t offset = 0;
};

/// The view that a Reshape, Transpose, Broadcast or Slice makes of its operand's. A Reshape may have none.
std::optional<View> viewThrough(const Node& node, const View& operand);

/// Whether two sets of strides address a tensor of this shape alike.
bool sameStrides(const Shape& shape, const Ints& a, const Ints& b);

/// The axes from the largest stride to the smallest.
Ints memoryOrder(const Ints& strides);

/// N, spatial..., C
Ints channelsLastOrder(int64_t rank);

}  // namespace onnxfit
