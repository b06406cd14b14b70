#include "onnx/unrolling.h"

#include "base/limits.h"
#include "ir/loop.h"
#include "onnx/lowering.h"

namespace onnxfit::onnx {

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
  return slicesAlong(x, axis);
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
