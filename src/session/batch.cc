#include "session/batch.h"

#include <algorithm>

#include "onnx/importer.h"
#include "parallel/micro_batches.h"

namespace onnxfit {

Batch Batch::joining(std::vector<Batch> microBatches) {
  Batch all{.examples = 0, .microBatches = std::move(microBatches)};
  for (int64_t i = 0; i < std::ssize(all.microBatches); ++i) {
    all.examples += all.microBatches[i].examples;
    for (const auto& [name, array] : all.microBatches[i].arrays) all.arrays[inMicroBatch(i, name)] = array;
  }
  return all;
}

TensorType Batch::typeOf(const std::string& name) const {
  const TensorType& type = arrays.at(name).type();
  return partial.contains(name) ? TensorType{type.dtype, replaced(type.shape, 0, examples)} : type;
}

bool Batch::hasTypesOf(const Batch& other) const {
  const auto areAlike = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.type() == b.second.type();
  };
  return examples == other.examples && std::ranges::equal(arrays, other.arrays, areAlike);
}

Placement Batch::placementOf(const std::string& input) const {
  if (const auto parsed = parseMicroBatchInput(input))
    return microBatches[parsed->microBatch].placementOf(parsed->input);
  return partial.contains(input) ? Placement::split(split) : Placement::whole();
}

Tensor Batch::whole(const std::string& name) const {
  if (const auto parsed = parseMicroBatchInput(name)) return microBatches[parsed->microBatch].whole(parsed->input);
  const Tensor& array = arrays.at(name);
  return partial.contains(name) ? fetchWhole(name) : array.transposed(range(0, array.rank()));
}

NamedTensors Batch::inputs(const RandomStream& step, int64_t first) const {
  NamedTensors all = arrays;
  const auto keyOf = [&](const Batch& batch) {
    return Tensor::ofInts({DType::I64, {2}}, {static_cast<int64_t>(step.bits(0)), first + batch.firstExample});
  };
  all[onnx::kRandomKeyInput] = keyOf(*this);
  for (int64_t i = 0; i < std::ssize(microBatches); ++i)
    all[inMicroBatch(i, onnx::kRandomKeyInput)] = keyOf(microBatches[i]);
  return all;
}

std::optional<int64_t> Batcher::capacity() const { return pipelined ? std::nullopt : microBatchCapacity(); }

std::optional<int64_t> Batcher::microBatchCapacity() const {
  return fixedSize ? std::optional(*fixedSize * (isPerReplica ? replicas : 1)) : std::nullopt;
}

Ints Batcher::microBatchBounds(int64_t examples, int64_t wanted) const {
  const std::optional<int64_t> most = microBatchCapacity();
  const int64_t parts = most ? ceilDiv(examples, *most) : std::min(wanted, examples);
  Ints bounds = range(0, parts + 1);
  for (int64_t& bound : bounds) bound = most ? std::min(bound * *most, examples) : ceilDiv(examples * bound, parts);
  return bounds;
}

Batch Batcher::batch(Dataset& data, std::span<const int64_t> examples) const {
  if (!pipelined) return microBatch(data, examples);
  const Ints bounds = microBatchBounds(std::ssize(examples), *pipelined);
  std::vector<Batch> parts;
  for (size_t i = 0; i + 1 < bounds.size(); ++i) {
    Batch& part = parts.emplace_back(microBatch(data, examples.subspan(bounds[i], bounds[i + 1] - bounds[i])));
    part.firstExample += bounds[i];
    // The next one reuses the data's buffers.
    for (auto& [name, array] : part.arrays) array = array.transposed(range(0, array.rank()));
  }
  return Batch::joining(std::move(parts));
}

Batch Batcher::microBatch(Dataset& data, std::span<const int64_t> examples) const {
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
