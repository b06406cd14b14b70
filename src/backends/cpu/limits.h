#pragma once

namespace onnxfit::cpu {

/// This machine's peak rates, which only a kernel whose tensors stay in cache can beat.
struct Limits {
  double operationsPerSecond;  ///< Of float32 multiply-adds in registers.
  double bytesPerSecond;       ///< Read and written by a copy.
};

/// Takes a few hundredths of a second.
Limits measureLimits(int threads);

}  // namespace onnxfit::cpu
