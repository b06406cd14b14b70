#include "layout/unwind.h"

namespace onnxfit {
namespace {

Packing throughTranspose(const Ints& order, const Packing& packing) {
  std::vector<Packing::Digit> digits = packing.digits();
  for (Packing::Digit& digit : digits) digit.axis = order[digit.axis];
  const Ints back = inversePermutation(order);
  return {{permuted(packing.box().start, back), permuted(packing.box().end, back)}, digits};
}

std::optional<Packing> throughSlice(const Ints& start, const Ints& step, const Packing& packing) {
  std::vector<Packing::Digit> digits = packing.digits();
  for (Packing::Digit& digit : digits) {
    if (std::abs(step[digit.axis]) != 1) return std::nullopt;
    digit.isReversed ^= step[digit.axis] < 0;
  }
  Box box = packing.box();
  for (int64_t axis = 0; axis < box.rank(); ++axis) {
    const int64_t first = start[axis] + box.start[axis] * step[axis];
    const int64_t last = start[axis] + (box.end[axis] - 1) * step[axis];
    box.start[axis] = std::min(first, last);
    box.end[axis] = std::max(first, last) + 1;
  }
  return Packing(box, digits);
}

std::optional<Packing> throughConcat(const Node& node, size_t operand, const Packing& packing) {
  const int64_t axis = node.attributes.integer("axis");
  int64_t offset = 0;
  for (size_t i = 0; i < operand; ++i) offset += node.operands[i].dim(axis);
  const Box part = Box::whole(node.operands[operand].shape()).shifted(axis, offset) & packing.box();
  if (part.size() == 0) return std::nullopt;
  return Packing(part.shifted(axis, -offset), packing.restrictedTo(part).digits());
}

}  // namespace

bool canUnwind(const Node& node) {
  return isElementwise(node.op) || node.op == Op::Reshape || node.op == Op::Transpose || node.op == Op::Slice ||
         node.op == Op::Concat || (node.op == Op::AllReduce && node.operands.size() == 1);
}

std::optional<Packing> unwind(const Node& node, size_t operand, const Packing& ofResult) {
  switch (node.op) {
    case Op::Reshape: return ofResult.reshaped(node.types[0].shape, node.operands[0].shape());
    case Op::Transpose: return throughTranspose(node.attributes.ints("order"), ofResult);
    case Op::Slice: return throughSlice(node.attributes.ints("start"), node.attributes.ints("step"), ofResult);
    case Op::Concat: return throughConcat(node, operand, ofResult);
    default: return ofResult;
  }
}

}  // namespace onnxfit
