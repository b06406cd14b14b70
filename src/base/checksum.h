#pragma once

#include "base/tensor.h"

namespace onnxfit {

/// XXH3, 64 bits. It finds damage and differences, not forgeries. An earlier checksum as `seed` chains the two.
uint64_t checksum(Bytes bytes, uint64_t seed = 0);

}  // namespace onnxfit
