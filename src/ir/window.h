#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// How a convolution's or pool's window slides over the spatial axes.
struct SlidingWindow {
  /// The geometry of a node of either family, forward or backward.
  explicit SlidingWindow(const Node& node);

  /// One element that a window covers. Both are flat, row-major positions.
  struct Tap {
    int64_t input;
    int64_t inWindow;
  };
  /// For each output position, the taps that fall inside the input, in row-major order.
  std::vector<std::vector<Tap>> taps() const;

  /// The forward operation's tensors: [N, C, spatial...].
  Shape inputShape;
  Shape outputShape;
  Shape window;
  Ints strides;
  Ints dilations;
  Ints padding;
};

}  // namespace onnxfit
