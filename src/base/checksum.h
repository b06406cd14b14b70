#pragma once

#include "base/tensor.h"

namespace onnxfit {

/// XXH3, 64 bits. It finds damage and differences, not forgeries. An earlier checksum as `seed` chains the two.
uint64_t checksum(Bytes bytes, uint64_t seed = 0);

/// The uint64 numbers that stand for strings: 53 bits of their checksums, so that they survive being doubles.
Tensor codesOfStrings(const std::vector<std::string>& texts, const Shape& shape);

}  // namespace onnxfit
