// Small facts about shapes and tensors that several layers need.
#pragma once

#include <algorithm>

#include "base/tensor.h"

namespace onnxfit {

/// The number of positions in one channel of [N, C, spatial...].
inline int64_t planeSize(const Shape& shape) { return elementCount(shape, 2, std::ssize(shape)); }

/// Whether all the elements have the same bits.
inline bool isUniform(const Tensor& value) {
  const Bytes bytes = value.bytes();
  return bytes.empty() || std::equal(bytes.begin() + byteSize(value.dtype()), bytes.end(), bytes.begin());
}

}  // namespace onnxfit
