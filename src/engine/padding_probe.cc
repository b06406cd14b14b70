#include "engine/padding_probe.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/notice.h"
#include "data/streaming.h"

namespace onnxfit {
namespace {

/// Overwrites an example's positions [length, end) with repeats of those before, which the model is sure to accept.
void repeatTokens(Tensor& array, int64_t example, int64_t length, int64_t end) {
  const int64_t tokenBytes = elementCount(array.shape(), 2, array.rank()) * byteSize(array.dtype());
  std::byte* row = array.data() + example * array.shape()[1] * tokenBytes;
  for (int64_t at = length; at < end; ++at)
    std::copy_n(row + at % length * tokenBytes, tokenBytes, row + at * tokenBytes);
}

bool differByRounding(const Tensor& a, const Tensor& b) {
  constexpr double kTolerance = 1e-5;
  if (a.type() != b.type() || !a.allFinite() || !b.allFinite()) return false;
  double largest = 0;
  double difference = 0;
  for (int64_t i = 0; i < a.size(); ++i) {
    largest = std::max(largest, std::abs(a.real(i)));
    difference = std::max(difference, std::abs(a.real(i) - b.real(i)));
  }
  return difference <= kTolerance * largest;
}

class Probe {
 public:
  Probe(Rank& rank, const GraphSpec& spec, const Dataset& data, const Padding& padding, int64_t examples)
      : rank_(rank), spec_(spec), data_(data), padding_(padding), examples_(examples) {}

  /// Tries the bucket of an example, on a batch of it and the shortest one.
  bool passes(int64_t example, bool overwritesPadding) {
    Ints chosen(examples_, std::ranges::min_element(padding_.lengths) - padding_.lengths.begin());
    chosen[0] = example;
    const int64_t length = padding_.lengthFor(chosen);
    Batch batch = plainBatch(data_, chosen);

    // A sequence that ends right at the cut shows what its last tokens read beyond it.
    Ints lengths = permuted(padding_.lengths, chosen);
    for (const std::string& name : padding_.arrays) repeatTokens(batch.arrays.at(name), 0, lengths[0], length);
    lengths[0] = length;
    countAllLabels(batch, lengths);

    const NamedTensors expected = run(batch);
    const NamedTensors cut = run(padding_.cut(batch, length));
    const auto agrees = [&](const auto& output) { return differByRounding(output.second, cut.at(output.first)); };
    const bool survivesCut = std::ranges::all_of(expected, agrees);
    if (!overwritesPadding) return survivesCut;
    overwritePadding(batch, lengths);
    return run(batch) == expected && survivesCut;
  }

 private:
  void countAllLabels(Batch& batch, const Ints& lengths) const {
    if (padding_.labels.empty()) return;
    Tensor& labels = batch.arrays.at(padding_.labels);
    if (isFloat(labels.dtype()) || labels.rank() != 2) return;
    for (int64_t row = 0; row < examples_; ++row) {
      for (const int64_t i : range(row * padding_.paddedLength, row * padding_.paddedLength + lengths[row])) {
        if (labels.integer(i) == kIgnoredLabel) labels.setInteger(i, 0);
      }
    }
  }

  void overwritePadding(Batch& batch, const Ints& lengths) const {
    for (const std::string& name : padding_.arrays) {
      if (padding_.masks.contains(name) || name == padding_.labels) continue;
      for (int64_t row = 0; row < examples_; ++row) {
        repeatTokens(batch.arrays.at(name), row, lengths[row], padding_.paddedLength);
      }
    }
  }

  NamedTensors run(const Batch& batch) { return rank_.run(spec_, batch, data_.path()); }

  Rank& rank_;
  const GraphSpec& spec_;
  const Dataset& data_;
  const Padding& padding_;
  int64_t examples_;
};

/// Runs `work` while the weights that train have the module's values with noise added. Without the noise, a branch that
/// starts at zero could hide that it sees the padding. What they have learned waits on the disk.
void withDisturbedWeights(Rank& rank, const Engine& engine, const std::function<void()>& work) {
  constexpr double kSpread = 0.04;
  const StoredTensors& tensors = engine.module().tensors;
  const auto trains = [](const StoredTensor& tensor) {
    return tensor.isState() && tensor.role == StoredTensor::Role::Trained;
  };
  NamedTensors learned;
  for (const StoredTensor& tensor : tensors) {
    if (!trains(tensor) || !engine.hasChanged(tensor)) continue;
    for (const auto& entry : rank.snapshot({tensor.name})) {
      const Tensor& value = entry.second;
      learned[tensor.name] = value.type().bytes() <= kLargestHeldBytes / 8
                                 ? value
                                 : makeStreamed(value.type(), [&](int64_t first, int64_t count) {
                                     return chunkOf(value, {first, count});
                                   });
    }
  }
  const auto restore = [&] {
    for (const StoredTensor& tensor : tensors) {
      if (!trains(tensor)) continue;
      learned.contains(tensor.name) ? rank.rollBack({{tensor.name, std::exchange(learned[tensor.name], {})}})
                                    : rank.load(tensor);
    }
  };
  try {
    for (size_t index = 0; index < tensors.size(); ++index) {
      const StoredTensor& tensor = tensors[index];
      if (!trains(tensor)) continue;
      const RandomStream noise(index);
      rank.write(tensor.name, [&](Chunk chunk) {
        Tensor disturbed({stateType(tensor).dtype, {chunk.count}});
        for (int64_t i = 0, at = chunk.first; i < chunk.count; ++i, ++at) {
          disturbed.setReal(i, tensor.value.real(at) + kSpread * (noise.uniform(at) - 0.5));
        }
        return disturbed;
      });
      for (const auto& [path, file] : engine.module().model.files) file->releasePages();
    }
    work();
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

/// Tries the bucket of each of these examples. All ranks get the same answer.
bool ignoresPadding(Rank& rank, onnx::Mode mode, const Dataset& data, const Padding& padding, const Ints& examples) {
  const Objective& objective = *rank.plan().module->objective;
  GraphSpec spec{GraphSpec::Kind::PaddingProbe, mode};
  // A large loss would drown a small change in what it reads.
  if (padding.labels.empty() && objective.readsPrediction()) spec.names = objective.tensors();
  Probe probe(rank, spec, data, padding, objective.inputs().fixedBatch.value_or(2));
  const bool ignores = std::ranges::all_of(examples, [&](int64_t example) {
    bool passes = false;
    try {
      passes = probe.passes(example, /*overwritesPadding=*/example == examples[0]);
    } catch (const UserError&) {
      // An axis may be declared dynamic and still have a Reshape that fixes it.
    }
    // Other processors round differently.
    return rank.communicator().greatest(passes ? 0 : 1) == 0;
  });
  rank.dropExecutables(GraphSpec::Kind::PaddingProbe);
  return ignores;
}

Padding confirmPadding(Engine& engine, onnx::Mode mode, const Dataset& data, bool isOneBatch) {
  Padding padding = engine.plan().cutsPadding(mode) ? engine.module().objective->findPadding(data) : Padding();
  if (padding.isEmpty()) return {};
  std::map<int64_t, int64_t> exampleByBucket;
  for (int64_t example = 0; example < data.size(); ++example)
    exampleByBucket[padding.lengthFor({&example, 1})] = example;
  if (isOneBatch) exampleByBucket.erase(exampleByBucket.begin(), std::prev(exampleByBucket.end()));
  exampleByBucket.erase(padding.paddedLength);

  std::map<std::string, bool>& verdicts = engine.paddingVerdicts;
  const auto keyOf = [&](int64_t length) {
    return fmt::format("{} {} {} {}", static_cast<int>(mode), padding.paddedLength, length,
                       fmt::join(padding.arrays, " "));
  };
  Ints untried;
  for (const auto& [length, example] : exampleByBucket) {
    if (!verdicts.contains(keyOf(length))) untried.push_back(example);
  }
  if (!untried.empty()) {
    const bool ignores = engine.fromFirstRank([&](Rank& rank) {
      bool own = false;
      withDisturbedWeights(rank, engine, [&] { own = ignoresPadding(rank, mode, data, padding, untried); });
      return own;
    });
    for (const int64_t example : untried) verdicts[keyOf(padding.lengthFor({&example, 1}))] = ignores;
  }
  if (std::ranges::all_of(exampleByBucket, [&](const auto& bucket) { return verdicts.at(keyOf(bucket.first)); }))
    return padding;
  notify(engine.observer(), "{}: the loss depends on the padding, so batches keep all {} positions.", data.path(),
         padding.paddedLength);
  return {};
}

}  // namespace

void trimPadding(Engine& engine, Loader& data, onnx::Mode mode, bool isOneBatch) {
  data.trimWith(std::bind_front(confirmPadding, std::ref(engine), mode), isOneBatch);
}

}  // namespace onnxfit
