// Sliding windows as ONNX's attributes describe them.
#pragma once

#include "onnx/lowering.h"

namespace onnxfit::onnx {

/// A sliding window with `auto_pad` and `ceil_mode` worked out.
struct Geometry {
  /// Only what the attributes say: `output` stays empty, and SAME padding is left to the caller.
  Geometry(const OnnxNode& node, const Shape& window);
  /// Over an input [N, C, spatial...].
  Geometry(const OnnxNode& node, const Shape& input, const Shape& window);

  Attributes attributes() const { return {{"strides", strides}, {"dilations", dilations}, {"padding", padBegin}}; }
  /// The distance that the window spans along a spatial axis.
  int64_t extent(int64_t axis) const { return (window[axis] - 1) * dilations[axis] + 1; }
  /// Shares `total` between the two ends of a spatial axis.
  void splitPadding(int64_t axis, int64_t total);
  /// int64 [places in the window, outputs]: where along a spatial axis each of them reads the input.
  Value tapCoordinates(Graph& graph, int64_t axis) const;

  Shape window;
  std::string autoPad;
  Ints strides;
  Ints dilations;
  Ints padBegin;
  Ints padEnd;
  Shape output;  ///< The spatial axes only.
};

/// An attribute of `size` numbers, which are all `least` if it is absent.
Ints boundedInts(const OnnxNode& node, std::string_view name, int64_t size, int64_t least);

/// The axes after N and C.
Shape spatialShape(Value x);

/// `y` plus a bias for each channel, if the node has that input.
Value withBias(const OnnxNode& node, size_t position, Value y);

}  // namespace onnxfit::onnx
