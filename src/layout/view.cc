#include "layout/view.h"

#include <algorithm>

namespace onnxfit {
namespace {

/// Walks both shapes from the inside out. Axes can merge only where they lie one after the other in memory.
std::optional<Ints> reshapedStrides(const Shape& from, const Ints& strides, const Shape& to) {
  Ints result = rowMajorStrides(to);
  if (elementCount(to) == 0) return result;
  int64_t next = std::ssize(from) - 1;
  int64_t run = 1;  // Evenly spaced elements that no new axis has taken yet.
  int64_t stride = 1;
  for (int64_t axis = std::ssize(to) - 1; axis >= 0; --axis) {
    for (; run % to[axis] != 0; --next) {
      if (from[next] == 1) continue;
      if (run == 1) stride = strides[next];
      if (strides[next] != stride * run) return std::nullopt;
      run *= from[next];
    }
    result[axis] = stride;
    stride *= to[axis];
    run /= to[axis];
  }
  return result;
}

/// The shape with the fewest axes that only splits those of both `a` and `b`, if there is one.
std::optional<Shape> commonRefinement(const Shape& a, const Shape& b) {
  Ints cuts = joined(joined(rowMajorStrides(a), rowMajorStrides(b)), {elementCount(a)});
  std::ranges::sort(cuts, std::greater());
  Shape shape;
  for (size_t i = 1; i < cuts.size(); ++i) {
    if (cuts[i - 1] % cuts[i] != 0) return std::nullopt;
    if (cuts[i - 1] > cuts[i]) shape.push_back(cuts[i - 1] / cuts[i]);
  }
  return shape;
}

/// Moves each axis with all its blocks.
View transposedBlocks(View view, const Shape& shape, const Ints& order) {
  const Shape blocked = view.blockedShape.value();
  std::vector<Ints> blocksOf(shape.size());
  for (int64_t axis = 0, block = 0; axis < std::ssize(shape); ++axis) {
    for (int64_t size = 1; size < shape[axis]; size *= blocked[block++]) blocksOf[axis].push_back(block);
  }
  Ints blockOrder;
  for (int64_t axis : order) blockOrder = joined(blockOrder, blocksOf[axis]);
  view.strides = permuted(view.strides, blockOrder);
  view.blockedShape = permuted(blocked, blockOrder);
  return view;
}

}  // namespace

View reshapedView(const View& view, const Shape& from, const Shape& to) {
  const Shape strided = view.blockedShape.value_or(from);
  if (const std::optional<Ints> strides = reshapedStrides(strided, view.strides, to)) {
    return {view.storage, *strides, view.offset};
  }
  const Shape blocked = commonRefinement(strided, to).value_or(strided);
  return {view.storage, reshapedStrides(strided, view.strides, blocked).value(), view.offset, blocked};
}

bool canViewThrough(Op op, const Shape& shape, const View& operand) {
  if (!operand.blockedShape || op == Op::Reshape) return true;
  return op == Op::Transpose && commonRefinement(*operand.blockedShape, shape) == operand.blockedShape;
}

View viewThrough(const Node& node, const View& operand) {
  const Shape& from = node.operands[0].shape();
  if (node.op == Op::Reshape) return reshapedView(operand, from, node.types[0].shape);
  if (operand.blockedShape) return transposedBlocks(operand, from, node.attributes.ints("order"));
  View view = operand;
  if (node.op == Op::Transpose) {
    view.strides = permuted(operand.strides, node.attributes.ints("order"));
  } else if (node.op == Op::Broadcast) {
    for (size_t axis = 0; axis < from.size(); ++axis) view.strides[axis] *= from[axis] == 1 ? 0 : 1;
  } else if (node.types[0].size() > 0) {
    view.offset += dot(node.attributes.ints("start"), operand.strides);
    for (size_t axis = 0; axis < from.size(); ++axis) view.strides[axis] *= node.attributes.ints("step")[axis];
  }
  return view;
}

bool sameStrides(const Shape& shape, const Ints& a, const Ints& b) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && a[axis] != b[axis]) return false;
  }
  return true;
}

Ints memoryOrder(const Ints& strides) {
  Ints order = range(0, std::ssize(strides));
  std::ranges::stable_sort(order, {}, [&](int64_t axis) { return -std::abs(strides[axis]); });
  return order;
}

Ints channelsLastOrder(int64_t rank) { return joined(joined({0}, range(2, rank)), {1}); }

}  // namespace onnxfit
