// Elementwise loops over contiguous arrays, in the best instruction set that the processor has.
#pragma once

#include <cstdint>

#include "base/dtype.h"
#include "ir/op.h"

namespace onnxfit::cpu {

/// result[i] = f(a[i], b[i], c[i]). The result may be one of the operands; unused operands are ignored.
using Loop = void (*)(void* result, const void* a, const void* b, const void* c, int64_t count);

struct LoopKey {
  Op op;
  DType operand;  ///< Of the last operand.
  DType result;
  bool tanhForm = false;
  int scalarOperand = -1;  ///< The position of an operand that is one number, which only float arithmetic can take.
};

/// Null if there is none for these types.
Loop findLoop(const LoopKey& key);

/// Adds a tile of contiguous rows into `sums[row * rowStride + column * columnStride]`.
using Accumulate = void (*)(double* sums, int64_t rowStride, int64_t columnStride, const float* tile, int64_t rows,
                            int64_t columns);
Accumulate findAccumulate();

}  // namespace onnxfit::cpu
