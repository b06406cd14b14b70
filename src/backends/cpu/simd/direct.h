// The inner routines of direct convolution, in the best instruction set that the processor has. Each channel is a plane
// of pixels, a vector holds neighbouring pixels, and all offsets count floats.
#pragma once

#include <cstdint>
#include <span>

namespace onnxfit::cpu {

/// One source channel under one place of the window.
struct DirectTerm {
  int64_t source;  ///< From a target pixel's place in its plane.
  int64_t weight;  ///< Of the first target channel.
};

/// Target planes in which each pixel is the sum over the terms of a source pixel times a weight.
struct DirectSum {
  std::span<const int64_t> vectors;  ///< Where each starts in a plane. They do not overlap.
  std::span<const DirectTerm> terms;
  int64_t targets;
  int64_t planeStride;
  int64_t weightStride;  ///< From one target channel to the next.
};

struct DirectRoutines {
  int64_t lanes;
  void (*convolve)(const DirectSum& sum, float* target, const float* source, const float* weights);
  /// Adds to `totals`, a matrix of targets by terms, the products of the pixels that each weight brings together.
  void (*correlate)(const DirectSum& sum, float* totals, const float* source, const float* target);
};

const DirectRoutines& directRoutines();

}  // namespace onnxfit::cpu
