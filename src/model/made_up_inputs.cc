#include "model/made_up_inputs.h"

#include <algorithm>

#include "onnx/importer.h"

namespace onnxfit {
namespace {

/// Sizes for the axes that a model leaves open.
struct Guess {
  int64_t examples;
  int64_t others;
};

/// Sizes that suit text and tables, images, single examples, and sound. Then those of the first weight, for a model
/// that leaves even its features open.
std::vector<Guess> guessesFor(const StoredTensors& tensors) {
  std::vector<Guess> guesses = {{2, 32},  {2, 48}, {2, 224}, {2, 256}, {2, 512},
                                {2, 576}, {1, 32}, {1, 1},   {2, 2},   {1, 16000}};
  const auto weight = std::ranges::find_if(tensors, &StoredTensor::isState);
  if (weight == tensors.end()) return guesses;
  for (const int64_t size : weight->value.shape()) guesses.push_back({2, size});
  return guesses;
}

/// Nothing if they would be too large.
std::optional<ArrayFile> makeUp(const ModelInputs& inputs, const Guess& guess) {
  constexpr int64_t kMostBytes = 1 << 28;
  ArrayFile file{.path = "the made-up inputs"};
  int64_t bytes = 0;
  for (const onnx::ValueRecord& input : inputs.records) {
    const InputFacts& facts = inputs.roles.at(input.name);
    if (facts.isOptional) continue;
    TensorType type{onnx::computeType(input.dtype.value())};
    for (const onnx::Dimension& axis : input.shape.value_or(std::vector<onnx::Dimension>(2))) {
      type.shape.push_back(axis.size.value_or(
          type.rank() == facts.exampleAxis ? inputs.fixedBatch.value_or(guess.examples) : guess.others));
    }
    if (type.bytes() > kMostBytes - bytes) return std::nullopt;
    bytes += type.bytes();
    file.arrays[input.name] = Tensor::scalar(type.dtype, 1).strided(type.shape, Ints(type.rank(), 0));
  }
  return file;
}

}  // namespace

std::string describeShapes(const NamedTensors& arrays) {
  std::string text;
  for (const auto& [name, array] : arrays) text += (text.empty() ? "" : ", ") + name + toString(array.shape());
  return text;
}

void tryMadeUpInputs(const ModelInputs& inputs, const StoredTensors& tensors,
                     const std::function<bool(const ArrayFile&)>& attempt) {
  std::set<std::string> tried;
  for (const Guess& guess : guessesFor(tensors)) {
    const std::optional<ArrayFile> file = makeUp(inputs, guess);
    if (file && tried.insert(describeShapes(file->arrays)).second && attempt(*file)) return;
  }
}

}  // namespace onnxfit
