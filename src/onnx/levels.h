// Linear quantisation: real = (level - zero point) * scale. Rounding is flat, so its gradient is taken to be that of
// the identity wherever the level is in range: the straight-through estimator, as in PyTorch's fake quantisation.
#pragma once

#include "onnx/lowering.h"

namespace onnxfit::onnx {

/// Where a tensor's scales and zero points lie: one of each for all of it, or for each slice or block of an axis.
struct Scaling {
  Value scale;
  Value zero;  ///< A float, like the scale.
  Ints axes;   ///< Without blocks: as many of these as the scale has axes.
  int64_t blockSize = 0;
};

/// Lines up a scale or a zero point with a tensor of this shape.
Value spread(Value parameter, const Shape& shape, const Ints& axes, int64_t blockSize = 0);

/// Levels of `dtype`, with their twin.
Item quantise(Value x, const Scaling& scaling, DType dtype);

/// `bits` is below 8 for bytes that hold several levels along their last axis.
Value dequantise(const Item& levels, const Scaling& scaling, int64_t bits = 8);

/// The scale and the zero point that fit all of `x` into 8 bits. Padding that the importer knows of does not count.
Scaling dynamicScaling(const OnnxNode& node, Value x);
/// `x` rounded by those.
Value roundDynamically(const OnnxNode& node, Value x);

/// The levels as floats, through which the gradient passes if it can.
Value floatLevels(const Item& levels);

/// If the node only moves or picks among levels, gives its results the twins of theirs. `lower` lowers it for other
/// inputs.
void passTwinsOn(const NodeRecord& node, const Items& inputs, std::vector<std::optional<Item>>& results,
                 const std::function<std::vector<std::optional<Item>>(Items)>& lower);
bool movesLevels(const NodeRecord& node);

}  // namespace onnxfit::onnx
