#pragma once

#include "backends/cpu/simd/winograd.h"
#include "ir/window.h"
#include "layout/packing.h"

namespace onnxfit::cpu {

/// The tiles that cover a batch of images.
int64_t countTiles(const Shape& images);

/// Where the tiles, patches and weights of a 3x3 convolution lie. It goes from source to target, both channels-last.
/// For the input's gradient, that is the convolution from output to input with the window turned round.
class WinogradTiling {
 public:
  /// Weights lie in square blocks of this many channels, a whole number of vectors on any processor.
  static constexpr int64_t kBlock = 16;

  explicit WinogradTiling(const Node& node);

  /// The numbers of channels.
  int64_t sources() const { return sliding_.inputShape[1]; }
  int64_t targets() const { return sliding_.outputShape[1]; }
  int64_t tiles() const { return countTiles(sliding_.outputShape); }

  /// Pixels beyond the image read as zeros. For a tile that will be written, give `outside` as a place to discard them.
  Pixels patch(float* source, int64_t tile);
  Pixels tile(float* target, int64_t tile, float* outside = nullptr);

  /// Pixels of the target, counted through all its images.
  struct Area {
    int64_t firstPixel;
    int64_t rows;
    int64_t columns;
    int64_t rowStride;
  };
  /// What some tiles cover, up to the end of the first one's row.
  Area areaOf(int64_t firstTile, int64_t tiles) const;

  Packing packing() const;
  /// The weights between two channels, in that packing. Those of the next targets follow, up to the end of the block.
  Spaced window(float* weights, int64_t source, int64_t target) const;

 private:
  Pixels square(float* images, const Shape& shape, int64_t tile, int side, int64_t up, int64_t left,
                float* outside) const;

  SlidingWindow sliding_;
  bool isTurned_;
  std::vector<float> zeros_;
};

}  // namespace onnxfit::cpu
