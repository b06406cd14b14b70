#include "backends/cpu/staging.h"

#include <algorithm>

namespace onnxfit::cpu {
namespace {

Value valueIn(const Node& node, size_t slot) {
  return slot < node.operands.size() ? node.operands[slot] : node.result(slot - node.operands.size());
}

/// The value beneath a conversion between bfloat16 and float32, in the direction that ends in `to`.
Value beneathCast(Value value, DType to) {
  const DType from = to == DType::F32 ? DType::BF16 : DType::F32;
  return value.op() == Op::Cast && value.dtype() == to && value.operand(0).dtype() == from ? value.operand(0) : value;
}

}  // namespace

const Node& withoutCasts(const Node& node) {
  if (node.op != Op::Fused) return node;
  const Graph& body = node.attributes.graph("body");
  const Node& inner = beneathCast(body.outputs[0].value, DType::BF16).node();
  if (inner.operands.size() != node.operands.size() || inner.types.size() > node.types.size()) return node;
  for (size_t i = 0; i < inner.operands.size(); ++i) {
    const Node& source = beneathCast(inner.operands[i], DType::F32).node();
    if (source.op != Op::Input || source.attributes.text("name") != std::to_string(i)) return node;
  }
  // The results keep their places, and any further ones are rounded copies.
  for (size_t i = 0; i < node.types.size(); ++i) {
    const Value source = beneathCast(body.outputs[i].value, DType::BF16);
    if (i < inner.types.size() ? source != inner.result(i) : &source.node() != &inner) return node;
  }
  return inner;
}

size_t innerSlot(const Node& node, size_t slot) {
  const size_t operands = node.operands.size();
  if (node.op != Op::Fused || slot < operands) return slot;
  return operands + beneathCast(node.attributes.graph("body").outputs[slot - operands].value, DType::BF16).index();
}

Staging::Staging(const KernelSpec& spec, int64_t partRank, int threads)
    : inner_{withoutCasts(spec.node), spec.strides, spec.overwrites},
      parts_(sublist(spec.node.operands[0].shape(), 0, spec.node.operands[0].rank() - partRank)),
      threads_(threads) {
  if (&inner_.node == &spec.node) return;
  inner_.strides.resize(inner_.resultSlot(inner_.node.types.size()));
  inner_.overwrites.resize(inner_.node.types.size());
  bytesPerThread_ = roundUp(std::ssize(inner_.strides) * int64_t{sizeof(std::byte*)}, kAlignment);
  for (size_t slot = 0; slot < spec.strides.size(); ++slot) {
    const Value value = valueIn(spec.node, slot);
    if (value.dtype() == valueIn(inner_.node, innerSlot(spec.node, slot)).dtype()) continue;
    conversions_.push_back({slot, innerSlot(spec.node, slot), value.shape(), spec.strides[slot]});
    if (slot >= inner_.strides.size()) continue;
    const Shape part = sublist(value.shape(), std::ssize(parts_), value.rank());
    inner_.strides[slot] = joined(Ints(parts_.size(), 0), rowMajorStrides(part));
    conversions_.back().bufferOffset = bytesPerThread_;
    bytesPerThread_ += roundUp(elementCount(part) * int64_t{sizeof(float)}, kAlignment);
  }
}

KernelArguments Staging::argumentsFor(const KernelArguments& given, int thread) const {
  std::byte* own = given.scratch + thread * bytesPerThread_;
  auto** tensors = reinterpret_cast<std::byte**>(own);
  std::copy_n(given.tensors, inner_.strides.size(), tensors);
  for (const Conversion& conversion : conversions_) {
    if (conversion.bufferOffset >= 0) tensors[conversion.wideSlot] = own + conversion.bufferOffset;
  }
  return {tensors, shared(given).scratch};
}

void Staging::convert(const KernelArguments& given, const KernelArguments& own, int64_t part, bool ofResults) const {
  for (const auto& [narrowSlot, wideSlot, shape, narrowStrides, bufferOffset] : conversions_) {
    if ((wideSlot >= inner_.resultSlot()) != ofResults) continue;
    const Ints& wideStrides = inner_.strides[wideSlot];
    auto* narrow = given.get<uint16_t>(narrowSlot);
    float* wide = own.floats(wideSlot);
    for (int64_t axis = std::ssize(parts_) - 1, rest = part; axis >= 0; rest /= parts_[axis--]) {
      const int64_t index = rest % parts_[axis] * shape[axis] / parts_[axis];
      narrow += index * narrowStrides[axis];
      wide += index * wideStrides[axis];
    }
    const size_t down = parts_.size();
    for (int64_t row = 0; row < (down + 1 < shape.size() ? shape[down] : 1); ++row) {
      uint16_t* narrowRow = narrow + row * narrowStrides[down];
      float* wideRow = wide + row * wideStrides[down];
      ofResults ? round_(narrowRow, wideRow, nullptr, nullptr, shape.back())
                : widen_(wideRow, narrowRow, nullptr, nullptr, shape.back());
    }
  }
}

}  // namespace onnxfit::cpu
