#include "compile/shard_spec.h"

#include <algorithm>

namespace onnxfit {

Tensor assemble(const TensorType& type, const std::vector<ShardSpec>& specs, const std::vector<Tensor>& vectors) {
  std::map<int64_t, std::pair<const ShardSpec*, Tensor>> stored;  // By device.
  for (size_t rank = 0; rank < vectors.size(); ++rank) {
    const ShardSpec& held = specs[rank];
    if (!held.answers) continue;
    auto& [holder, elements] = stored[held.device];
    if (holder == nullptr)
      elements = held.isShard ? Tensor({type.dtype, {elementCount(held.layout.shape)}}) : vectors[rank];
    if (held.isShard)
      std::ranges::copy(vectors[rank].bytes(), elements.data() + held.chunk.first * byteSize(type.dtype));
    holder = &held;
  }
  Tensor whole = stored.size() > 1 ? Tensor(type) : Tensor();
  for (const auto& [device, entry] : stored) {
    const auto& [held, elements] = entry;
    const Tensor part = held->layout.unpack(elements);
    if (!held->split) return part.reshaped(type.shape);
    held->split->putPart(whole, part, device);
  }
  return whole;
}

}  // namespace onnxfit
