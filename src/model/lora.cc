#include "model/lora.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "model/lora_nodes.h"
#include "model/tensor_uses.h"
#include "onnx/editor.h"

namespace onnxfit {
namespace {

using onnx::GraphRecord;
using onnx::NodeRecord;

void removeFactors(GraphRecord& graph, const LoraTargets& targets) {
  std::set<std::string> factors;
  for (const LoraTarget& target : targets) factors.insert({target.downName(), target.upName()});
  std::erase_if(graph.initializers, [&](const auto& tensor) { return factors.contains(tensor.name); });
  std::erase_if(graph.inputs, [&](const auto& input) { return factors.contains(input.name); });
}

/// The runs of targets that change one weight in one orientation.
std::vector<std::span<const LoraTarget>> byWeight(const LoraTargets& targets) {
  const auto keyOf = [](const LoraTarget& target) {
    return std::pair(target.layers[0].weight, target.layers[0].isStoredByOutput);
  };
  std::vector<std::span<const LoraTarget>> groups;
  for (auto first = targets.begin(); first != targets.end(); first += std::ssize(groups.back())) {
    groups.emplace_back(first, std::find_if(first, targets.end(),
                                            [&](const LoraTarget& next) { return keyOf(next) != keyOf(*first); }));
  }
  return groups;
}

/// weight + scale * left right. T is the type that `dtype` stands for.
template <class T>
Tensor plusProduct(const Tensor& weight, const Tensor& left, const Tensor& right, double scale, DType dtype,
                   bool keepsZeros) {
  Tensor sum({dtype, weight.shape()});
  copyBytes(weight.converted(dtype).bytes(), sum.data());
  const std::vector<double> rightElements = right.reals();
  const int64_t rank = right.shape()[0];
  const int64_t columns = right.shape()[1];
  std::vector<double> change(columns);
  for (int64_t row = 0; row < weight.shape()[0]; ++row) {
    std::ranges::fill(change, 0);
    double* changes = change.data();
    for (int64_t k = 0; k < rank; ++k) {
      const double factor = scale * left.real(row * rank + k);
      const double* terms = rightElements.data() + k * columns;
#pragma omp simd
      for (int64_t column = 0; column < columns; ++column) changes[column] += factor * terms[column];
    }
    T* elements = reinterpret_cast<T*>(sum.data()) + row * columns;
    for (int64_t column = 0; column < columns; ++column) {
      if (!keepsZeros || elements[column] != 0) elements[column] += static_cast<T>(changes[column]);
    }
  }
  return sum;
}

/// The factors of all of a weight's targets side by side, and each part's in its own rows of B.
std::pair<Tensor, Tensor> joinedFactors(const GraphRecord& graph, std::span<const LoraTarget> targets, int64_t rank) {
  const LinearLayer& layer = targets[0].layers[0];
  const int64_t ranks = rank * std::ssize(targets);
  Tensor up({layer.dtype, {layer.outputWidth, ranks}});
  Tensor down({layer.dtype, {ranks, layer.inputWidth}});
  for (int64_t i = 0; i < std::ssize(targets); ++i) {
    const QkvPart part = targets[i].part.value_or(QkvPart{.width = layer.outputWidth});
    const Tensor runs = graph.storedTensor(targets[i].upName())->value.reshaped({part.groups, part.width, rank});
    up.setStrided(runs, {layer.outputWidth / part.groups * ranks, ranks, 1}, part.first * ranks + i * rank);
    down.setStrided(graph.storedTensor(targets[i].downName())->value, {layer.inputWidth, 1},
                    i * rank * layer.inputWidth);
  }
  return {up, down};
}

/// For the targets of one weight, in its own orientation and dtype.
Tensor mergedWeight(const GraphRecord& graph, std::span<const LoraTarget> targets, int64_t rank, double scale) {
  const LoraTarget& target = targets[0];
  const Tensor& weight = graph.storedTensor(target.layers[0].weight)->value;
  auto [left, right] = joinedFactors(graph, targets, rank);
  if (!target.layers[0].isStoredByOutput) left = std::exchange(right, left.transposed({1, 0})).transposed({1, 0});
  Tensor merged =
      weight.dtype() == DType::F64
          ? plusProduct<double>(weight, left, right, scale, DType::F64, target.keepsZeros)
          : plusProduct<float>(weight, left, right, scale, DType::F32, target.keepsZeros).converted(weight.dtype());
  if (!merged.allFinite()) {
    reject(
        "with LoRA merged, \"{}\" is infinite or NaN as {}, so no model was written. Try a lower --lr or --lora-alpha.",
        target.layers[0].weight, nameOf(weight.dtype()));
  }
  return merged;
}

bool isOnlyReader(const LoraTarget& target, const TensorUses& uses) {
  const auto isOwn = [&](const TensorUses::Use& use) {
    const auto isLayer = [&](const LinearLayer& layer) { return layer.is(*use.node); };
    return use.node->type == "Shape" || (use.position == 1 && std::ranges::any_of(target.layers, isLayer));
  };
  return std::ranges::all_of(uses.finalUses(uses.directUses(target.layers[0].weight)), isOwn);
}

/// Points the target's layers at a new initializer.
void untie(onnx::Model& model, const LoraTarget& target, const Tensor& merged) {
  onnx::Editor editor(model);
  std::map<bool, std::string> operands;  // By whether they are the weight transposed.
  editGraphs(model.graph, [&](GraphRecord& graph) {
    for (NodeRecord& node : graph.nodes) {
      const auto layer = std::ranges::find_if(target.layers, [&](const LinearLayer& each) { return each.is(node); });
      if (layer == target.layers.end()) continue;
      const bool isTransposed = layer->isStoredByOutput != (node.integer("transB", 0) != 0);
      std::string& operand = operands[isTransposed];
      if (operand.empty()) {
        const Tensor value = isTransposed ? merged.transposed({1, 0}) : merged;
        operand = editor.addInitializer(layer->weight + ".merged", value.converted(layer->dtype));
        model.graph.initializers.back().external = model.graph.storedTensor(layer->weight)->external;
      }
      node.inputs[1] = operand;
    }
  });
}

}  // namespace

NamedTensors Lora::initialFactors(uint64_t seed) const {
  // A head forks its stream by the ranks of its tensors, so 0 is free.
  const RandomStream streams = RandomStream(seed).fork(kRandomHead).fork(0);
  NamedTensors factors;
  for (const LoraTarget& target : targets_) {
    const LinearLayer& layer = target.layers[0];
    const RandomStream random = streams.fork(factors.size());
    Tensor down({layer.dtype, {rank_, layer.inputWidth}});
    for (int64_t i = 0; i < down.size(); ++i)
      down.setReal(i, (2 * random.uniform(i) - 1) / std::sqrt(layer.inputWidth));
    factors[target.downName()] = down;
    factors[target.upName()] = Tensor({layer.dtype, {target.outputWidth(), rank_}});
  }
  return factors;
}

void Lora::attach(onnx::Model& model, const NamedTensors& factors) const {
  onnx::Editor editor(model);
  for (const LoraTarget& target : targets_) {
    for (const std::string& name : {target.downName(), target.upName()}) {
      editor.addInitializerRecord({.name = name, .value = factors.at(name)});
    }
  }
  addLoraNodes(model, targets_, scale_);
}

void Lora::merge(onnx::Model& model, const std::function<void(const std::string&)>& notice) const {
  LoraTargets targets = targets_;
  const size_t quantised = std::erase_if(
      targets, [](const LoraTarget& target) { return std::ranges::any_of(target.layers, &LinearLayer::isQuantised); });
  if (quantised > 0) {
    notice(fmt::format(
        "Merging into a quantised weight would lose precision, so LoRA stays as nodes beside {} of them.", quantised));
  }
  const std::vector<std::span<const LoraTarget>> groups = byWeight(targets);
  std::vector<Tensor> merged;
  for (const std::span<const LoraTarget> group : groups) {
    merged.push_back(mergedWeight(model.graph, group, rank_, scale_));
    model.releasePages();
  }
  removeLoraNodes(model, targets);
  removeFactors(model.graph, targets);

  const onnx::Model unmerged = model;
  const TensorUses uses(unmerged, unmerged.graph.outputNames());
  for (size_t i = 0; i < groups.size(); ++i) {
    const LoraTarget& target = groups[i][0];
    const std::string& weight = target.layers[0].weight;
    if (isOnlyReader(target, uses)) {
      onnx::TensorRecord& record = *model.graph.storedTensor(weight);
      record.value = merged[i];
      record.edited = true;
    } else {
      notice(fmt::format("Other nodes read \"{}\" too, so its linear layer gets a merged weight of its own.", weight));
      untie(model, target, merged[i]);
    }
  }
}

}  // namespace onnxfit
