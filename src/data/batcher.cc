#include "data/batcher.h"

#include <algorithm>

#include "parallel/micro_batches.h"

namespace onnxfit {

std::optional<int64_t> BatchRules::capacity() const {
  return fixedSize ? std::optional(*fixedSize * (isPerReplica ? replicas : 1)) : std::nullopt;
}

std::vector<Chunk> BatchRules::microBatchesOf(int64_t examples) const {
  const std::optional<int64_t> most = capacity();
  const int64_t count = most ? ceilDiv(examples, *most) : std::min(microBatches, examples);
  const auto startOf = [&](int64_t i) { return most ? std::min(i * *most, examples) : ceilDiv(examples * i, count); };
  std::vector<Chunk> parts;
  for (int64_t i = 0; i < count; ++i) parts.push_back({startOf(i), startOf(i + 1) - startOf(i)});
  return parts;
}

std::vector<Chunk> BatchRules::runsOf(int64_t examples) const {
  return isPipelined ? std::vector<Chunk>{{0, examples}} : microBatchesOf(examples);
}

Batch Batcher::batch(const Selection& selection, Chunk run) {
  if (!rules_.isPipelined) return microBatch(selection, run);
  Batch all{.examples = 0};
  for (const Chunk part : rules_.microBatchesOf(run.count)) {
    const Batch& added = all.microBatches.emplace_back(microBatch(selection, {run.first + part.first, part.count}));
    all.examples += added.examples;
    for (const auto& [name, array] : added.arrays)
      all.arrays[inMicroBatch(std::ssize(all.microBatches) - 1, name)] = array;
  }
  return all;
}

Batch Batcher::microBatch(const Selection& selection, Chunk part) {
  const Dataset& data = *selection.data;
  const int64_t graphs = rules_.isPerReplica ? rules_.replicas : 1;
  Batch batch{.examples = rules_.fixedSize.value_or(ceilDiv(part.count, graphs)), .movedAxes = data.axes()};
  const int64_t first = rules_.isPerReplica ? replica_ * batch.examples : 0;
  batch.firstExample = selection.offset + part.first + first;
  // A batch of fixed size is filled up with repeats.
  Ints chosen;
  Tensor isReal({DType::Bool, {batch.examples}});
  for (int64_t i = 0; i < batch.examples; ++i) {
    isReal.setInteger(i, first + i < part.count ? 1 : 0);
    chosen.push_back(selection.examples[part.first + (first + i) % part.count]);
  }
  // An axis of size 1 cannot be told from one that broadcasts, so every replica computes a lone example.
  if (rules_.replicas == graphs || batch.examples == 1) {
    batch.arrays = data.batch(chosen, chosen, buffers_);
  } else {
    batch.split = Split::balanced(batch.examples, rules_.replicas);
    const auto own = std::span(chosen).subspan(batch.split.bounds[replica_], batch.split.unitsOf(replica_));
    batch.arrays = data.batch(chosen, own, buffers_);
    for (const auto& [name, array] : batch.arrays) {
      if (data.hasRowPerExample(name)) batch.partial.insert(name);
    }
    batch.fetchWhole = [from = selection.data, chosen](const std::string& name) { return from->rows(name, chosen); };
  }
  if (part.count < batch.examples * graphs) batch.arrays[kIsRealInput] = isReal;
  if (rules_.carriesState) batch.arrays[kContinuesInput] = Tensor::scalar(DType::Bool, chosen[0] > 0 ? 1 : 0);
  return data.padding.cut(std::move(batch), selection.length);
}

void Batcher::prefetch(const Selection& selection) const {
  if (!selection.data->wantsPrefetch()) return;
  for (const auto [first, count] : rules_.microBatchesOf(selection.size())) {
    const Split shares = Split::balanced(count, rules_.replicas);
    selection.data->prefetch(
        std::span(selection.examples).subspan(first + shares.bounds[replica_], shares.unitsOf(replica_)));
  }
}

Batch sampleBatch(const Dataset& data, std::optional<int64_t> fixedSize) {
  // Two, because some models treat an axis of size one differently.
  Ints examples = range(0, fixedSize.value_or(2));
  for (int64_t& example : examples) example %= data.size();
  return plainBatch(data, examples);
}

}  // namespace onnxfit
