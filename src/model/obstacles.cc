#include "model/obstacles.h"

#include <algorithm>

#include "autodiff/gradients.h"
#include "base/error.h"
#include "data/batcher.h"
#include "ir/builder.h"
#include "model/import.h"
#include "model/made_up_inputs.h"

namespace onnxfit {
namespace {

using Messages = std::vector<std::string>;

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

Trial tryImport(const onnx::Model& model, const StoredTensors& tensors, const ModelInputs& inputs,
                const ArrayFile& file) {
  Trial trial{.shapes = describeShapes(file.arrays)};
  std::set<std::string> seen;  // The layers of a model repeat each other's faults.
  const auto onDoubt = [&](const onnx::NodeRecord& node, const std::string& doubt) {
    if (seen.insert(doubt).second) trial.obstacles.push_back(node.describe() + ": " + doubt);
  };
  try {
    Imported imported =
        importModel(model, tensors, model.graph.outputNames(), {.mode = onnx::Mode::Training, .onDoubt = onDoubt},
                    wholeBatch(file.arrays), {inputs.roles});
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
  tryMadeUpInputs(inputs, tensors, [&](const ArrayFile& file) {
    return trials.emplace_back(tryImport(model, tensors, inputs, file)).refusal.empty();
  });
  return !trials.empty() && trials.back().refusal.empty() ? trials.back().obstacles : explainFailure(trials);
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
