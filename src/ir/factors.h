// The narrow forms to which a kernel may round the float32 factors of its products, while it packs them.
#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// In the order of `--precision`'s choices. A MatMul, a convolution or an attention node may have one as {factors}.
enum class Factors : int64_t { Float32, BFloat16, Int16 };

inline Factors factorsOf(const Node& node) {
  return node.attributes.has("factors") ? Factors{node.attributes.integer("factors")} : Factors::Float32;
}

/// Products are summed over blocks of at most this depth, and the blocks' sums are added in float32.
inline constexpr int64_t kDeepestBlock = 384;

constexpr int64_t blockDepthOf(int64_t depth) { return roundUp(ceilDiv(depth, ceilDiv(depth, kDeepestBlock)), 4); }

/// In each block, a row of the left factor and a column of the right one are each multiplied by the largest number that
/// keeps it within these bounds. By Cauchy-Schwarz, no int32 sum can then overflow.
namespace int16 {

inline constexpr float kLargestElement = 32767;
inline constexpr float kLargestNorm = 46000;
/// Outside these, squares would leave float32's range, so all elements count as being as large as the largest.
inline constexpr float kLeastSquared = 0x1p-50F;
inline constexpr float kMostSquared = 0x1p50F;
/// A line that is smaller still is scaled as if it were this large.
inline constexpr float kLeastScaled = 0x1p-100F;
/// A multiplier keeps only these bits, so that it hardly depends on the order in which the squares were summed.
inline constexpr uint32_t kMultiplierBits = 0xffff0000;

}  // namespace int16
}  // namespace onnxfit
