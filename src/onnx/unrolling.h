// What the operators whose lowering grows with their operands have in common.
#pragma once

#include "ir/graph.h"

namespace onnxfit::onnx {

/// Rejects more than `kMostTurns`.
void checkTurns(int64_t turns);

/// Rejects a table that is too large to work out while compiling.
void checkTable(const Shape& shape);

/// The slices of `x` along `axis`, without that axis.
Values unstack(Value x, int64_t axis);

/// Joins one or more tensors of one type along a new axis, which counts from the end if it is negative.
Value stack(Values parts, int64_t axis);

}  // namespace onnxfit::onnx
