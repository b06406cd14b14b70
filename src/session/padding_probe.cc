#include "session/padding_probe.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/rewrite.h"
#include "session/task.h"

namespace onnxfit {
namespace {

/// Makes a graph a function of its batch alone, with all its effects among its outputs.
void makeRepeatable(Graph& graph) {
  constexpr double kLargestDraw = 1 - 0x1p-24;  // No dropout drops this one.
  graph = rewrite(graph, [](const Node& node) {
    return node.op == Op::Random ? Values{fullLike(node.result(), kLargestDraw)} : Values();
  });
  std::ranges::move(graph.updates, back_inserter(graph.outputs));
  graph.updates.clear();
}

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
  Probe(Session& session, const Recipe& recipe, const Dataset& data, const Padding& padding, int64_t examples)
      : session_(session), recipe_(recipe), data_(data), padding_(padding), examples_(examples) {}

  /// Tries the bucket of an example, on a batch of it and the shortest one.
  bool passes(int64_t example, bool overwritesPadding) {
    Ints chosen(examples_, std::ranges::min_element(padding_.lengths) - padding_.lengths.begin());
    chosen[0] = example;
    const int64_t length = padding_.lengthFor(chosen);
    Batch batch{.examples = examples_};
    for (const auto& [name, array] : data_.share().batch(chosen)) batch.arrays[name] = array;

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
    if (!padding_.arrays.contains(kLabelsInput)) return;
    Tensor& labels = batch.arrays.at(kLabelsInput);
    for (int64_t row = 0; row < examples_; ++row) {
      for (const int64_t i : range(row * padding_.paddedLength, row * padding_.paddedLength + lengths[row])) {
        if (labels.integer(i) == kIgnoredLabel) labels.setInteger(i, 0);
      }
    }
  }

  void overwritePadding(Batch& batch, const Ints& lengths) const {
    for (const std::string& name : padding_.arrays) {
      if (name == kMaskInput || name == pairedName(kMaskInput) || name == kLabelsInput) continue;
      for (int64_t row = 0; row < examples_; ++row) {
        repeatTokens(batch.arrays.at(name), row, lengths[row], padding_.paddedLength);
      }
    }
  }

  NamedTensors run(const Batch& batch) { return session_.executable(recipe_, batch)(batch.inputs(RandomStream(0), 0)); }

  Session& session_;
  const Recipe& recipe_;
  const Dataset& data_;
  const Padding& padding_;
  int64_t examples_;
};

}  // namespace

bool ignoresPadding(Session& session, Recipe recipe, const Dataset& data, const Padding& padding, int64_t examples) {
  std::map<int64_t, int64_t> exampleByBucket;
  for (int64_t example = 0; example < data.size(); ++example) {
    exampleByBucket[padding.lengthFor({&example, 1})] = example;
  }
  exampleByBucket.erase(padding.paddedLength);
  recipe.complete = makeRepeatable;
  recipe.needsFloat32 = true;  // Coarser rounding would pass for a dependence.
  Probe probe(session, recipe, data, padding, examples);
  return std::ranges::all_of(exampleByBucket, [&](const auto& bucket) {
    bool passes = false;
    try {
      passes = probe.passes(bucket.second, /*overwritesPadding=*/bucket == *exampleByBucket.begin());
    } catch (const UserError&) {
      // An axis may be declared dynamic and still have a Reshape that fixes it.
    }
    // Other processors round differently.
    return std::ranges::count(session.communicator().gatherText(passes ? "passed" : "failed"), "failed") == 0;
  });
}

void disturbWeights(Session& session) {
  constexpr double kSpread = 0.04;
  const StoredTensors& tensors = session.compiler().tensors();
  for (size_t index = 0; index < tensors.size(); ++index) {
    const StoredTensor& tensor = tensors[index];
    if (!tensor.isState() || tensor.role != StoredTensor::Role::Trained) continue;
    const TensorType type = stateType(tensor);
    const RandomStream noise(index);
    session.write(tensor.name, type, [&](Chunk chunk) {
      Tensor disturbed({type.dtype, {chunk.count}});
      for (int64_t i = 0, at = chunk.first; i < chunk.count; ++i, ++at) {
        disturbed.setReal(i, tensor.value.real(at) + kSpread * (noise.uniform(at) - 0.5));
      }
      return disturbed;
    });
  }
  for (const auto& [path, file] : session.compiler().model().files) file->releasePages();
}

}  // namespace onnxfit
