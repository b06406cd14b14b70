// What a file may ask of us. Each limit is far above real models and data. docs/limits.md lists them.
#pragma once

#include <cstdint>

namespace onnxfit {

/// The fuzzers have smaller limits on work, so that what stays inside them is quick, and what is slow has escaped them.
constexpr int64_t orWhenFuzzing([[maybe_unused]] int64_t limit, [[maybe_unused]] int64_t smaller) {
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
  return smaller;
#else
  return limit;
#endif
}

inline constexpr int64_t kMostAxes = 64;
/// Of one tensor. It leaves room to multiply by an element's size, and to add up many tensors, without overflow.
inline constexpr int64_t kMostElements = int64_t{1} << 48;
/// Of subgraphs and calls together, and of JSON.
inline constexpr int kDeepestNesting = 64;

/// In a file, and again with functions inlined and loops unrolled.
inline constexpr int64_t kMostNodes = orWhenFuzzing(2'000'000, 2'000);
/// The turns that one loop or operator is unrolled to, and the length of a sequence.
inline constexpr int64_t kMostTurns = orWhenFuzzing(10'000, 64);
inline constexpr int64_t kLargestFixedBatch = 1 << 24;
/// For each example, of a tensor that depends on no input and no weight. It need not ever be stored.
inline constexpr int64_t kLargestConstant = int64_t{1} << 36;

/// What compiling a model may compute and hold: its tables, and the values that decide shapes.
inline constexpr int64_t kMostFoldedElements = orWhenFuzzing(1 << 27, 1 << 15);
inline constexpr int64_t kMostFoldedOperations = orWhenFuzzing(int64_t{1} << 33, 1 << 18);
/// Both grow by this once a shape depends on the data, since it may take most of the model to find it.
inline constexpr int64_t kDataFoldingFactor = orWhenFuzzing(32, 1);

/// External tensors may overlap, but not add up to more than this many times their files.
inline constexpr int64_t kMostExternalReuse = 64;
/// An archive may unpack to the larger of this size and this multiple of its own.
inline constexpr int64_t kFreelyUnpackedBytes = orWhenFuzzing(1 << 30, 1 << 20);
inline constexpr int64_t kMostUnpackedRatio = 100;
/// As in the format's own library.
inline constexpr int64_t kLargestSafetensorsHeader = 100'000'000;

}  // namespace onnxfit
