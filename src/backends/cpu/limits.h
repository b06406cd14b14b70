#pragma once

namespace onnxfit::cpu {

/// What no kernel can beat on this machine, but for one whose tensors stay in cache.
struct Limits {
  double operationsPerSecond;  ///< Of float32 multiply-adds in registers.
  double bytesPerSecond;       ///< Read and written by a copy.
};

/// Takes a few hundredths of a second.
Limits measureLimits(int threads);

}  // namespace onnxfit::cpu
