// Narrow weights as float32, in the best instruction set that the processor has.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace onnxfit::cpu {

/// A run of levels along the last axis of a Dequantise.
struct LevelRun {
  const std::byte* bytes;  ///< Of the axis's first level.
  const float* scales;     ///< Likewise.
  const float* zeros;
  int64_t scaleStride;
  int64_t zeroStride;
  const float* codes;  ///< Null unless the levels are codes.
  int64_t rows = 1;    ///< Runs that follow each other along the axis before. A block alone is too short for a call.
  std::array<int64_t, 3> rowStrides{};  ///< Of the bytes, the scales and the zeros.
};

/// Writes the real values of `count` levels of each row, from `first` on.
using WidenLevels = void (*)(float* to, const LevelRun& run, int64_t first, int64_t count);

WidenLevels findWidenLevels(int64_t bits, bool isSigned);

}  // namespace onnxfit::cpu
