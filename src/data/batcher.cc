#include "data/batcher.h"

#include <algorithm>
#include <numeric>

#include "parallel/micro_batches.h"

namespace onnxfit {
namespace {

/// Cuts a list into runs of at most `room` items, of which the heaviest is as light as can be. Returns their bounds.
Ints balancedRuns(const Ints& weights, int64_t runs, int64_t room) {
  const auto boundsWithin = [&](int64_t limit) {
    Ints bounds = {0};
    for (int64_t run = 0; run < runs; ++run) {
      int64_t end = bounds.back();
      for (int64_t sum = 0; end < std::ssize(weights) && end - bounds.back() < room && (sum += weights[end]) <= limit;)
        ++end;
      bounds.push_back(end);
    }
    return bounds;
  };
  int64_t low = 0;
  for (int64_t high = std::reduce(weights.begin(), weights.end()); low < high;) {
    const int64_t middle = std::midpoint(low, high);
    boundsWithin(middle).back() == std::ssize(weights) ? high = middle : low = middle + 1;
  }
  return boundsWithin(low);
}

}  // namespace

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
  const Ints examples = sublist(selection.examples, part.first, part.first + part.count);
  const MaskArray mask = rules_.balancesBy;
  const bool isBalanced = data.arrays().contains(mask.name) && part.count > rules_.replicas;
  // The batch has `room` places for each of some runs of the examples, and is filled up with repeats.
  const int64_t graphs = rules_.isPerReplica ? rules_.replicas : 1;
  const int64_t room = isBalanced ? ceilDiv(3 * part.count, 2 * rules_.replicas)
                                  : rules_.fixedSize.value_or(ceilDiv(part.count, graphs));
  const int64_t first = rules_.isPerReplica ? replica_ * room : 0;
  const Ints bounds =
      isBalanced ? balancedRuns(mask.countTokens(data, examples), rules_.replicas, room) : Ints{first, part.count};
  Batch batch{.examples = (std::ssize(bounds) - 1) * room,
              .firstExample = selection.offset + part.first + (isBalanced ? bounds[replica_] - replica_ * room : first),
              .movedAxes = data.axes(),
              .alike = selection.shapesVary ? 0 : data.size() / part.count};
  Ints chosen(batch.examples);
  Tensor isReal({DType::Bool, {batch.examples}});
  for (int64_t run = 0, i = 0; run + 1 < std::ssize(bounds); ++run) {
    for (int64_t example = bounds[run]; example < bounds[run] + room; ++example, ++i) {
      isReal.data()[i] = static_cast<std::byte>(example < bounds[run + 1]);
      chosen[i] = examples[example < part.count ? example : example % part.count];
    }
  }
  const auto shortenFillers = [=](Tensor rows, int64_t start) {
    for (int64_t row = 0; row < rows.shape()[0]; ++row) {
      if (isReal.integer(start + row) == 0) mask.keepOneToken(rows, row);
    }
    return rows;
  };

  // An axis of size 1 cannot be told from one that broadcasts, so every replica computes a lone example.
  if (rules_.replicas == graphs || batch.examples == 1) {
    batch.arrays = data.batch(chosen, chosen, buffers_);
  } else {
    batch.split = Split::balanced(batch.examples, rules_.replicas);
    const auto own = std::span(chosen).subspan(batch.split.bounds[replica_], batch.split.unitsOf(replica_));
    batch.arrays = data.batch(chosen, own, buffers_);
    if (isBalanced) batch.arrays[mask.name] = shortenFillers(data.rows(mask.name, own), batch.split.bounds[replica_]);
    for (const auto& [name, array] : batch.arrays) {
      if (data.hasRowPerExample(name)) batch.partial.insert(name);
    }
    batch.fetchWhole = [=, from = selection.data](const std::string& name) {
      return isBalanced && name == mask.name ? shortenFillers(from->rows(name, chosen), 0) : from->rows(name, chosen);
    };
  }
  if (part.count < batch.examples * graphs) batch.arrays[kIsRealInput] = isReal;
  if (rules_.carriesState) batch.arrays[kContinuesInput] = Tensor::scalar(DType::Bool, chosen[0] > 0 ? 1 : 0);
  return batch;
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
  for (int64_t i = data.size(); i < std::ssize(examples); ++i) examples[i] %= data.size();
  return plainBatch(data, examples);
}

}  // namespace onnxfit
