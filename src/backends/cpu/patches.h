#pragma once

#include <array>

#include "backends/cpu/product.h"
#include "ir/window.h"

namespace onnxfit::cpu {

/// One group's channels of a channels-last tensor, as the matrix that im2col would store: a row for each pixel of the
/// convolution's result, and a column for each tap and channel. Only the blocks that are asked for ever exist.
class Patches {
 public:
  Patches(const SlidingWindow& sliding, int64_t groups);

  int64_t rows() const { return examples_ * output_[0] * output_[1] * output_[2]; }
  int64_t columns() const { return std::ssize(runs_) * runLength_; }
  /// Whether the tensor itself is that matrix.
  bool isPointwise() const { return isPointwise_; }

  /// `source` points at the group's first channel. It may write a vector beyond the end of each row.
  void gather(float* to, int64_t stride, const float* source, Block part) const;
  /// The adjoint.
  void scatterAdd(float* target, const float* from, int64_t stride, Block part) const;

 private:
  using Axes = std::array<int64_t, 3>;

  /// Taps that are neighbours in memory.
  struct Run {
    Axes offset;         ///< Of its first tap from its pixel, in the source.
    int64_t firstWhole;  ///< The pixels of a row for which it lies wholly inside the source's row.
    int64_t endWhole;
  };

  /// The same columns of some neighbouring pixels.
  struct Piece {
    int64_t row;  ///< In the block, as is the column.
    int64_t column;
    int64_t source;
    int64_t pixels;
    int64_t length;
  };

  template <class Clear, class Visit>
  void forEachPiece(Block part, const Clear& clear, const Visit& visit) const;

  const TileRoutines& tiles_ = tileRoutines();
  int64_t examples_;
  int64_t channels_;
  Axes input_;
  Axes output_;
  Axes strides_;
  Axes firstInside_{};  // The pixels whose windows see no padding.
  Axes endInside_{};
  std::vector<Run> runs_;
  int64_t runTaps_;
  int64_t runLength_;
  bool isPointwise_;
};

}  // namespace onnxfit::cpu
