#include "base/checksum.h"

#include <xxhash.h>

namespace onnxfit {

uint64_t checksum(Bytes bytes, uint64_t seed) { return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed); }

}  // namespace onnxfit
