#include <cstring>

#include "base/error.h"
#include "reference/families.h"

namespace onnxfit::reference {
namespace {

/// The strides at which a Slice reads, or a Pad writes, a tensor of shape `whole`.
Ints steppedStrides(const Node& node, const Shape& whole) {
  Ints strides = rowMajorStrides(whole);
  for (size_t axis = 0; axis < strides.size(); ++axis) strides[axis] *= node.attributes.ints("step")[axis];
  return strides;
}

int64_t startOffset(const Node& node, const Shape& whole) {
  return dot(node.attributes.ints("start"), rowMajorStrides(whole));
}

Tensor broadcast(const Tensor& x, const Shape& shape) {
  Ints strides = rowMajorStrides(x.shape());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (x.shape()[axis] == 1) strides[axis] = 0;
  }
  return x.strided(shape, strides);
}

Tensor pad(const Node& node, const Tensor& x) {
  Tensor result(node.types[0]);
  result.setStrided(x, steppedStrides(node, result.shape()), startOffset(node, result.shape()));
  return result;
}

Tensor concat(const Node& node, const Tensors& parts) {
  Tensor result(node.types[0]);
  const Ints strides = rowMajorStrides(result.shape());
  const int64_t axis = node.attributes.integer("axis");
  int64_t start = 0;
  for (const Tensor& part : parts) {
    result.setStrided(part, strides, start * strides[axis]);
    start += part.shape()[axis];
  }
  return result;
}

/// Calls `visit(position in the table, position in the gathered tensor)` for each element with an index in range.
template <class Visit>
void forEachGathered(const Node& node, const Tensor& table, const Tensor& indices, Visit visit) {
  const int64_t axis = node.attributes.integer("axis");
  const int64_t outer = elementCount(table.shape(), 0, axis);
  const int64_t rows = table.shape()[axis];
  const int64_t inner = elementCount(table.shape(), axis + 1, table.rank());
  for (int64_t o = 0; o < outer; ++o) {
    for (int64_t n = 0; n < indices.size(); ++n) {
      const int64_t row = indices.integer(n);
      if (row < 0 || row >= rows) continue;
      for (int64_t i = 0; i < inner; ++i) visit((o * rows + row) * inner + i, (o * indices.size() + n) * inner + i);
    }
  }
}

Tensor gather(const Node& node, const Tensor& table, const Tensor& indices) {
  Tensor result(node.types[0]);
  const int64_t width = byteSize(table.dtype());
  forEachGathered(node, table, indices, [&](int64_t from, int64_t to) {
    std::memcpy(result.data() + to * width, table.data() + from * width, width);
  });
  return result;
}

Tensor scatterBy(Op combine, const Node& node, const Tensors& operands) {
  const Tensor& base = operands[0];
  Accumulators results(base.type(), combine);
  for (int64_t i = 0; i < base.size(); ++i) results.add(i, base, i);
  forEachGathered(node, base, operands[1], [&](int64_t to, int64_t from) { results.add(to, operands[2], from); });
  return results.result();
}

Tensor scatter(const Node& node, const Tensors& operands) {
  // The other ways to combine are named after their primitives.
  if (const auto combine = opNamed(node.attributes.text("combine"))) return scatterBy(*combine, node, operands);
  const Tensor& base = operands[0];
  Tensor result = base.strided(base.shape(), rowMajorStrides(base.shape()));
  const int64_t width = byteSize(base.dtype());
  forEachGathered(node, base, operands[1], [&](int64_t to, int64_t from) {
    std::memcpy(result.data() + to * width, operands[2].data() + from * width, width);
  });
  return result;
}

}  // namespace

Tensor evaluateMovement(const Node& node, const Tensors& operands) {
  const Tensor& x = operands.at(0);
  const Shape& shape = node.types[0].shape;
  switch (node.op) {
    case Op::Copy:
    case Op::Reshape: return x.reshaped(shape);
    case Op::Transpose: return x.transposed(node.attributes.ints("order"));
    case Op::Broadcast: return broadcast(x, shape);
    case Op::Slice: return x.strided(shape, steppedStrides(node, x.shape()), startOffset(node, x.shape()));
    case Op::Pad: return pad(node, x);
    case Op::Concat: return concat(node, operands);
    case Op::Gather: return gather(node, x, operands[1]);
    case Op::ScatterAdd: return scatterBy(Op::Add, node, operands);
    case Op::Scatter: return scatter(node, operands);
    default: fail("the oracle cannot evaluate {}", nameOf(node.op));
  }
}

}  // namespace onnxfit::reference
