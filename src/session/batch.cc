#include "session/batch.h"

#include "onnx/importer.h"

namespace onnxfit {

TensorType Batch::typeOf(const std::string& name) const {
  const TensorType& type = arrays.at(name).type();
  return partial.contains(name) ? TensorType{type.dtype, replaced(type.shape, 0, examples)} : type;
}

Tensor Batch::whole(const std::string& name) const {
  const Tensor& array = arrays.at(name);
  return partial.contains(name) ? fetchWhole(name) : array.transposed(range(0, array.rank()));
}

NamedTensors Batch::inputs(const RandomStream& step, int64_t first) const {
  NamedTensors all = arrays;
  all[onnx::kRandomKeyInput] =
      Tensor::ofInts({DType::I64, {2}}, {static_cast<int64_t>(step.bits(0)), first + firstExample});
  return all;
}

std::optional<int64_t> Batcher::capacity() const {
  return fixedSize ? std::optional(*fixedSize * (isPerReplica ? replicas : 1)) : std::nullopt;
}

Batch Batcher::batch(Dataset& data, std::span<const int64_t> examples) const {
  const int64_t real = std::ssize(examples);
  const int64_t graphs = isPerReplica ? replicas : 1;
  Batch batch{.examples = fixedSize.value_or(ceilDiv(real, graphs))};
  batch.firstExample = isPerReplica ? replica * batch.examples : 0;
  Ints chosen = range(batch.firstExample, batch.firstExample + batch.examples);
  Tensor isReal({DType::Bool, {batch.examples}});
  for (int64_t i = 0; i < batch.examples; ++i) {
    isReal.setInteger(i, chosen[i] < real ? 1 : 0);
    chosen[i] = examples[chosen[i] % real];
  }

  // An axis of size 1 cannot be told from one that broadcasts, so every replica computes a lone example.
  if (replicas == graphs || batch.examples == 1) {
    batch.arrays = data.batch(chosen);
  } else {
    batch.split = Split::balanced(batch.examples, replicas);
    batch.arrays =
        data.batch(chosen, std::span(chosen).subspan(batch.split.bounds[replica], batch.split.unitsOf(replica)));
    for (const auto& [name, array] : batch.arrays) {
      if (data.hasRowPerExample(name)) batch.partial.insert(name);
    }
    batch.fetchWhole = [&data, chosen](const std::string& name) { return data.rows(name, chosen); };
  }
  if (real < batch.examples * graphs) batch.arrays[kIsRealInput] = isReal;
  return batch;
}

}  // namespace onnxfit
