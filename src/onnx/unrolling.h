// What the operators that step along an axis have in common.
#pragma once

#include "ir/graph.h"

namespace onnxfit::onnx {

/// The most turns that one loop or recurrence is unrolled to, and the longest sequence.
inline constexpr int64_t kMostTurns = 10'000;

/// Rejects a count above that.
void checkTurns(int64_t turns);

/// The slices of `x` along `axis`, without that axis.
Values unstack(Value x, int64_t axis);

/// Joins one or more tensors of one type along a new axis, which counts from the end if it is negative.
Value stack(Values parts, int64_t axis);

}  // namespace onnxfit::onnx
