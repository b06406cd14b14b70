#pragma once

#include "ir/graph.h"

namespace onnxfit {

Value gelu(Value x, bool tanhForm);
Value softmax(Value x, int64_t axis);
Value logSoftmax(Value x, int64_t axis);
/// Normalises over the axes from `axis` on. Scale and bias broadcast to those axes.
Value layerNorm(Value x, Value scale, Value bias, int64_t axis, double epsilon);
/// A Dequantise, with scales and zero points that broadcast to its result.
Value dequantised(Value bytes, Value scales, Value zeroPoints, const Attributes& format);
/// Where the elements that a GatherAlong takes lie in its flattened data.
Value flatPositions(Value data, Value indices);
/// The loss for each label, with classes on the last axis of `logits`.
Value crossEntropy(Value logits, Value labels);

/// Every axis of a batch norm's operand but the channels.
Ints batchNormAxes(Value x);
/// A batch norm's first result, y, from its other two: the mean and the variance.
Value normaliseBatch(Value x, Value scale, Value bias, Value mean, Value variance, double epsilon);

/// What a composite means: its results, computed from `operands` with simpler primitives, in their graph.
Values decompose(const Node& composite, const Values& operands);

}  // namespace onnxfit
