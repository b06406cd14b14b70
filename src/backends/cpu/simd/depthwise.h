// The inner routines of depthwise convolution, in the best instruction set that the processor has. A pixel, and a place
// in the window of weights, is a contiguous array of channels. All offsets count floats.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace onnxfit::cpu {

/// What one place in the window brings together, along some of the axes. The offsets of all axes add up.
struct DepthwiseTap {
  int64_t source;
  int64_t weight;
};

/// Evenly spaced pixels of a row whose windows meet the padding alike, so that they share each load of a weight.
struct PixelRun {
  /// The most pixels in a run: as many as the processor has multiply-adds in flight.
  static constexpr int kLongest = 8;

  int64_t target;
  int64_t length;
  std::vector<DepthwiseTap> taps;  ///< Of its first pixel.
};

/// Some of a target row, in which each pixel is the sum over its taps of a source pixel times the weights.
struct DepthwiseRow {
  std::span<const DepthwiseTap> taps;  ///< Along all axes but the last.
  std::span<const PixelRun> runs;
  int64_t channels;
  int64_t sourceStep;  ///< Between the pixels of a run.
  int64_t targetStep;
};

struct DepthwiseRoutines {
  void (*convolve)(const DepthwiseRow& row, float* target, const float* source, const float* weights);
  /// Adds to each weight the products of the source and target pixels that it brings together.
  void (*correlate)(const DepthwiseRow& row, float* weights, const float* source, const float* target);
};

const DepthwiseRoutines& depthwiseRoutines();

}  // namespace onnxfit::cpu
