#include "onnx/unrolling.h"

#include "base/limits.h"
#include "onnx/lowering.h"

namespace onnxfit::onnx {
namespace {

// A slice's gradient is as large as what it was cut from. Cutting in halves makes all gradients n log n, not n^2.
void appendSlices(Value x, int64_t axis, Values& slices) {
  const int64_t size = x.dim(axis);
  if (size == 1) slices.push_back(squeeze(x, axis));
  if (size <= 1) return;
  appendSlices(sliceAxis(x, axis, 0, size / 2), axis, slices);
  appendSlices(sliceAxis(x, axis, size / 2, size - size / 2), axis, slices);
}

}  // namespace

void checkTurns(int64_t turns) {
  if (turns > kMostTurns)
    reject("it would unroll to more than {} steps. Use shorter sequences or smaller sizes.", kMostTurns);
}

void checkTable(const Shape& shape) {
  if (elementCount(shape) <= kMostFoldedElements) return;
  reject("it needs a table of shape {}, and the most is {} elements. Use smaller sizes.", toString(shape),
         kMostFoldedElements);
}

Values unstack(Value x, int64_t axis) {
  checkTurns(x.dim(axis));
  Values slices;
  appendSlices(x, axis, slices);
  return slices;
}

Value stack(Values parts, int64_t axis) {
  const TensorType type = parts.at(0).type();
  axis = wrapAxis(axis, type.rank() + 1);
  for (Value& part : parts) {
    if (part.type() != type) reject("cannot stack {} with {}", toString(type), toString(part.type()));
    part = unsqueeze(part, axis);
  }
  return concat(parts, axis);
}

}  // namespace onnxfit::onnx
