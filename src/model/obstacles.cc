#include "model/obstacles.h"

#include <algorithm>

#include "autodiff/gradients.h"
#include "base/error.h"
#include "ir/builder.h"
#include "model/import.h"
#include "model/inputs.h"

namespace onnxfit {
namespace {

using Messages = std::vector<std::string>;

/// Sizes for the axes that a model leaves open.
struct Guess {
  int64_t examples;
  int64_t others;
};

/// Sizes that suit text and tables, images, single examples, and sound. Then those of the first weight, for a model
/// that leaves even its features open.
std::vector<Guess> guessesFor(const StoredTensors& tensors) {
  std::vector<Guess> guesses = {{2, 32}, {2, 224}, {2, 256}, {2, 512}, {1, 32}, {1, 1}, {2, 2}, {1, 16000}};
  const auto weight = std::ranges::find_if(tensors, &StoredTensor::isState);
  if (weight == tensors.end()) return guesses;
  for (const int64_t size : weight->value.shape()) guesses.push_back({2, size});
  return guesses;
}

/// Whether a later axis of an input, such as a recurrent state's, is the one that another input starts with. If it has
/// no name to tell by, it is taken for that unless the input's own first axis is open.
bool leadsAnotherInput(const onnx::Dimension& axis, const onnx::ValueRecord& input, const InputRecords& inputs) {
  if (axis.name.empty() && !input.shape->front().size) return false;
  return std::ranges::any_of(inputs, [&](const onnx::ValueRecord& other) {
    if (!other.shape || other.shape->empty() || other.shape->front().size) return false;
    return axis.name.empty() || other.shape->front().name == axis.name;
  });
}

Shape guessShape(const onnx::ValueRecord& input, const ModelInputs& inputs, const Guess& guess) {
  const int64_t examples = inputs.fixedBatch.value_or(guess.examples);
  if (!input.shape) return {examples, guess.others};
  Shape shape;
  for (const onnx::Dimension& axis : *input.shape) {
    const bool isExamples = shape.empty() || leadsAnotherInput(axis, input, inputs.records);
    shape.push_back(axis.size.value_or(isExamples ? examples : guess.others));
  }
  return shape;
}

/// Ones, which are as good an index as they are a mask or a scale. Nothing if they would be too many.
std::optional<Batch> makeUpBatch(const ModelInputs& inputs, const Guess& guess) {
  constexpr int64_t kMostBytes = 1 << 28;
  Batch batch{.examples = inputs.fixedBatch.value_or(guess.examples)};
  int64_t bytes = 0;
  for (const onnx::ValueRecord& input : inputs.records) {
    if (isOptionalDecoderInput(input, inputs.records)) continue;
    const TensorType type = {onnx::computeType(input.dtype.value()), guessShape(input, inputs, guess)};
    bytes += type.bytes();
    if (bytes > kMostBytes) return std::nullopt;
    batch.arrays[input.name] = Tensor::scalar(type.dtype, 1).strided(type.shape, Ints(type.rank(), 0));
  }
  return batch;
}

std::string describeShapes(const Batch& batch) {
  std::string text;
  for (const auto& [name, array] : batch.arrays) text += (text.empty() ? "" : ", ") + name + toString(array.shape());
  return text;
}

/// Takes the gradient of all float outputs, which rejects an operator that has none.
bool hasWeightToTrain(Imported& imported, const StoredTensors& tensors) {
  Value loss = full(imported.graph, {DType::F32, {}}, 0);
  for (const Value output : imported.values) {
    if (isFloat(output.dtype())) loss = loss + cast(total(output), DType::F32);
  }
  Values weights;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.role != StoredTensor::Role::Trained || !tensor.isState()) continue;
    weights.push_back(state(imported.graph, tensor.name, stateType(tensor)));
  }
  return gradients(loss, weights) != Values(weights.size());
}

/// The outcome of importing a model for one batch.
struct Trial {
  std::string shapes;
  Messages obstacles;
  std::string refusal;  ///< What ended the import, if anything did.
};

Trial tryImport(const onnx::Model& model, const StoredTensors& tensors, const Batch& batch) {
  Trial trial{.shapes = describeShapes(batch)};
  std::set<std::string> seen;  // The layers of a model repeat each other's faults.
  const auto onDoubt = [&](const onnx::NodeRecord& node, const std::string& doubt) {
    if (seen.insert(doubt).second) trial.obstacles.push_back(node.describe() + ": " + doubt);
  };
  try {
    Imported imported = importModel(model, tensors, model.graph.outputNames(),
                                    {.mode = onnx::Mode::Training, .onDoubt = onDoubt}, batch);
    if (hasWeightToTrain(imported, tensors)) return trial;
    trial.obstacles.push_back(
        formatMessage("No float output depends on a weight that trains. Choose weights with --train "
                      "or --lora, add a --head, or name a tensor of scores with --model-output."));
  } catch (const UserError& error) {
    trial.refusal = error.what();
  }
  return trial;
}

/// A refusal that is only due to a bad guess names sizes, and so differs from trial to trial. A real one recurs.
Messages explainFailure(const std::vector<Trial>& trials) {
  const std::string advice = "`onnxfit plan` tries the model on your data.";
  if (trials.empty()) return {"The inputs are too large to make up, so nothing was tried. " + advice};
  const auto recurrences = [&](const Trial& trial) {
    return std::ranges::count(trials, trial.refusal, &Trial::refusal);
  };
  Trial trial = std::ranges::max(trials, {}, recurrences);
  trial.obstacles.push_back(trial.refusal);
  if (recurrences(trial) == 1) {
    trial.obstacles.push_back(fmt::format("That was on the made-up inputs {}. {}", trial.shapes, advice));
  }
  return trial.obstacles;
}

Messages tryGuesses(const onnx::Model& model, const StoredTensors& tensors) {
  const ModelInputs inputs(model, model.graph.outputNames());
  std::vector<Trial> trials;
  for (const Guess& guess : guessesFor(tensors)) {
    const std::optional<Batch> batch = makeUpBatch(inputs, guess);
    if (!batch || std::ranges::count(trials, describeShapes(*batch), &Trial::shapes) > 0) continue;
    trials.push_back(tryImport(model, tensors, *batch));
    if (trials.back().refusal.empty()) return trials.back().obstacles;
  }
  return explainFailure(trials);
}

}  // namespace

std::vector<std::string> findObstacles(const onnx::Model& model, const StoredTensors& tensors) {
  if (!onnx::unsupportedOperators(model, model.graph.outputNames()).empty()) return {};
  try {
    return tryGuesses(model, tensors);
  } catch (const UserError& error) {
    return {error.what()};
  }
}

}  // namespace onnxfit
