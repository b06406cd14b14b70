#include "base/checksum.h"

#include <xxhash.h>

namespace onnxfit {

uint64_t checksum(Bytes bytes, uint64_t seed) { return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed); }

Tensor codesOfStrings(const std::vector<std::string>& texts, const Shape& shape) {
  Ints codes;
  for (const std::string& text : texts)
    codes.push_back(static_cast<int64_t>(checksum(std::as_bytes(std::span(text))) >> 11));
  return Tensor::ofInts({DType::U64, shape}, codes);
}

}  // namespace onnxfit
