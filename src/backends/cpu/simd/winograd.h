// The transforms of Winograd's F(4x4, 3x3), in the best instruction set that the processor has. Each works on `count`
// contiguous channels, which must fill whole vectors. A tile of the output, the patch of the input that it sees and a
// window of weights each turn into 36 numbers, the "points", where their convolution is an elementwise product.
#pragma once

#include <array>
#include <cstdint>

namespace onnxfit::cpu {

constexpr int kWindowSide = 3;
constexpr int kTileSide = 4;
constexpr int kPatchSide = kTileSide + kWindowSide - 1;
constexpr int kPoints = kPatchSide * kPatchSide;

/// The pixels of a patch or a tile, row by row. Each has its own address, so that padding needs no special case.
struct Pixels {
  std::array<float*, kPoints> addresses;
  int64_t firstChannel = 0;

  float* operator[](int index) const { return addresses[index] + firstChannel; }
};

/// Points, or the places of a window, at even distances.
struct Spaced {
  float* first;
  int64_t distance;

  float* operator[](int index) const { return first + index * distance; }
  Spaced operator+(int64_t offset) const { return {first + offset, distance}; }
};

struct WinogradRoutines {
  void (*fromPatch)(Spaced points, const Pixels& patch, int64_t count);
  void (*fromWindow)(Spaced points, Spaced window, int64_t count);
  void (*toTile)(const Pixels& tile, Spaced points, int64_t count);
  /// The adjoints of `fromWindow` and `toTile`, for the weights' gradient.
  void (*addToWindow)(Spaced window, Spaced points, int64_t count);
  void (*fromTile)(Spaced points, const Pixels& tile, int64_t count);
};

const WinogradRoutines& winogradRoutines();

}  // namespace onnxfit::cpu
