#include "engine/as_written.h"

#include <algorithm>

#include "engine/evaluation.h"
#include "engine/other_weights.h"

namespace onnxfit {
namespace {

bool isRoundedInFile(const StoredTensor& tensor) {
  return tensor.isState() && (tensor.value.dtype() == DType::F16 || tensor.value.dtype() == DType::BF16);
}

Tensor readRounded(const StoredTensor& tensor, Rank& rank) {
  return rank.read(tensor.name).converted(tensor.value.dtype());
}

/// The module's model with the learned values. Unlike a `TunedModel`, every process gets them.
onnx::Model trainedModel(Engine& engine) {
  onnx::Model model = engine.module().model;
  for (const StoredTensor& tensor : engine.module().tensors) {
    if (!tensor.isState() || !engine.hasChanged(tensor)) continue;
    model.graph.storedTensor(tensor.name)->value = engine.fromFirstRank(std::bind_front(readRounded, tensor));
  }
  return model;
}

/// Gives each layer its merged weight, and a branch that adds nothing. One whose weight is shared keeps its branch.
void mergeLora(Engine& engine, OtherWeights& written) {
  const Module& module = engine.module();
  LoraTargets targets = module.adaptation->targets();
  std::erase_if(targets, [&](const LoraTarget& target) {
    const StoredTensor* weight = module.findWeight(target.layers[0].weight);
    return weight == nullptr || !isRoundedInFile(*weight) ||
           std::ranges::count(module.tensors, weight->name, &StoredTensor::tiedTo) > 0;
  });
  if (targets.empty()) return;
  const onnx::Model trained = trainedModel(engine);
  onnx::Model merged = trained;
  module.adaptation->mergeInto(merged, Observer());
  for (const LoraTarget& target : targets) {
    const std::string& name = target.layers[0].weight;
    const Tensor& weight = merged.graph.storedTensor(name)->value;
    if (weight.data() == trained.graph.storedTensor(name)->value.data()) continue;
    written[name] = [weight](Rank&) { return weight; };
    written[target.upName()] = [up = module.findWeight(target.upName())](Rank&) { return Tensor(up->value.type()); };
  }
}

}  // namespace

std::optional<Evaluation> evaluateAsWritten(Engine& engine, Loader& data, bool mergesLora) {
  OtherWeights written;
  for (const StoredTensor& tensor : engine.module().tensors) {
    if (isRoundedInFile(tensor) && engine.hasChanged(tensor))
      written[tensor.name] = std::bind_front(readRounded, tensor);
  }
  if (mergesLora && engine.module().adaptation) mergeLora(engine, written);
  std::optional<Evaluation> evaluation;
  if (!written.empty()) withOtherWeights(engine, written, [&] { evaluation = evaluate(engine, data); });
  return evaluation;
}

}  // namespace onnxfit
