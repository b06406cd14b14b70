// Elementwise work behind a convolution. The kernel writes a few pixels at a time to its scratch memory, and the
// epilogue takes them from there while they are in the cache.
#pragma once

#include "backends/cpu/tile_program.h"

namespace onnxfit::cpu {

/// The convolution that a Fused node's body starts with, or else the node itself.
const Node& convolutionOf(const Node& node);

class ConvolutionEpilogue {
 public:
  /// `spec` is that of a Fused node.
  explicit ConvolutionEpilogue(const KernelSpec& spec);

  int64_t tileSize() const { return program_.tileSize(); }
  /// For each thread.
  int64_t scratchBytes() const { return program_.frameBytes(); }

  /// Some channels of neighbouring pixels, which are counted through all the images.
  struct Piece {
    float* data;
    int64_t pixelStride;
    int64_t firstPixel;
    int64_t pixels;
    int64_t firstChannel;
    int64_t channels;
  };

  /// One task's use of the epilogue.
  class Task {
   public:
    Task(const ConvolutionEpilogue& epilogue, const KernelArguments& arguments, std::byte* scratch)
        : epilogue_(epilogue), tensors_(arguments.tensors), frame_(epilogue.program_, scratch) {}

    void finish(const Piece& piece);

   private:
    void finishRun(const Piece& run);

    const ConvolutionEpilogue& epilogue_;
    std::byte* const* tensors_;
    TileProgram::Frame frame_;
  };

 private:
  /// Axes of pixels that every tensor crosses at an even pace are merged into one.
  struct Axis {
    int64_t size;
    Ints strides;  ///< By stream.
  };

  TileProgram program_;     // Stream 0 is the convolution's result, and stream i the kernel's slot i + 1.
  std::vector<Axis> axes_;  // The innermost first.
  Ints channelStrides_;
};

}  // namespace onnxfit::cpu
