// What a file may ask of us. Each limit is far above real models and data. docs/limits.md lists them.
#pragma once

#include <cstdint>

namespace onnxfit {

/// Fuzzing builds have smaller limits on work, so that a slow input shows work that no limit bounds.
constexpr int64_t orWhenFuzzing([[maybe_unused]] int64_t limit, [[maybe_unused]] int64_t smaller) {
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
  return smaller;
#else
  return limit;
#endif
}

inline constexpr int64_t kMostAxes = 64;
/// The elements of one tensor. Multiplying by an element's size, and adding up many tensors, cannot overflow.
inline constexpr int64_t kMostElements = int64_t{1} << 48;
/// The nesting of subgraphs and calls together, and that of JSON.
inline constexpr int kDeepestNesting = 64;

/// The nodes in a file, counted again after functions are inlined and loops unrolled.
inline constexpr int64_t kMostNodes = orWhenFuzzing(2'000'000, 2'000);
/// The iterations that one loop or operator is unrolled to, and the length of a sequence.
inline constexpr int64_t kMostTurns = orWhenFuzzing(10'000, 64);
/// How often the body of a loop within loops runs.
inline constexpr int64_t kMostNestedTurns = orWhenFuzzing(1'000'000, 256);
inline constexpr int64_t kLargestFixedBatch = 1 << 24;
/// The size, for each example, of a tensor that depends on no input and no weight, even if it is never stored.
inline constexpr int64_t kLargestConstant = int64_t{1} << 36;

/// What compiling a model may compute and hold: its tables, and the values that decide shapes.
inline constexpr int64_t kMostFoldedElements = orWhenFuzzing(1 << 27, 1 << 15);
inline constexpr int64_t kMostFoldedOperations = orWhenFuzzing(int64_t{1} << 33, 1 << 18);
/// Both folding limits grow by this factor for a shape that depends on the data, which may need most of the model.
inline constexpr int64_t kDataFoldingFactor = orWhenFuzzing(32, 1);

/// External tensors may overlap, but not add up to more than this many times their files.
inline constexpr int64_t kMostExternalReuse = 64;
/// An archive may unpack to the larger of this size and this multiple of its own.
inline constexpr int64_t kFreelyUnpackedBytes = orWhenFuzzing(1 << 30, 1 << 20);
inline constexpr int64_t kMostUnpackedRatio = 100;
/// The same limit as in the safetensors library.
inline constexpr int64_t kLargestSafetensorsHeader = 100'000'000;

}  // namespace onnxfit
