#include "model/lora.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "model/tensor_uses.h"
#include "onnx/editor.h"

namespace onnxfit {
namespace {

using onnx::GraphRecord;
using onnx::NodeRecord;

/// The main graph and every subgraph.
void editGraphs(GraphRecord& graph, const std::function<void(GraphRecord&)>& edit) {
  for (NodeRecord& node : graph.nodes) node.editSubgraphs([&](GraphRecord& body) { editGraphs(body, edit); });
  edit(graph);
}

std::string branchName(const LinearLayer& layer, std::string_view step) {
  return fmt::format("{}/lora/{}", layer.output, step);
}

/// The layer as it stands beside its branch.
LinearLayer renamed(LinearLayer layer) {
  layer.output = branchName(layer, "base");
  return layer;
}

/// The target and the layer of each node that is one.
class LayerIndex {
 public:
  struct Entry {
    const LoraTarget* target;
    LinearLayer layer;
  };

  void add(const LoraTarget& target, const LinearLayer& layer) {
    entries_.emplace(layer.output, Entry{&target, layer});
  }

  const Entry* find(const NodeRecord& node) const {
    const auto [first, end] = entries_.equal_range(node.outputs.empty() ? "" : node.outputs[0]);
    const auto found = std::find_if(first, end, [&](const auto& entry) { return entry.second.layer.is(node); });
    return found == end ? nullptr : &found->second;
  }

 private:
  std::multimap<std::string, Entry> entries_;
};

/// The layer's node and its branch. The last of them gives the layer's output.
std::vector<NodeRecord> withBranch(NodeRecord base, const LoraTarget& target, const LinearLayer& layer, double scale) {
  base.outputs = {renamed(layer).output};
  std::vector<NodeRecord> nodes = {base};
  const auto add = [&](std::string_view step, const char* type, onnx::Names inputs) {
    std::string name = branchName(layer, step);
    nodes.push_back({.name = name, .type = type, .inputs = std::move(inputs), .outputs = {name}});
    return name;
  };
  const std::string x = base.integer("transA", 0) != 0 ? add("input", "Transpose", {base.inputs[0]}) : base.inputs[0];
  std::string narrow = add("down", "MatMul", {x, add("A", "Transpose", {target.downName()})});
  const onnx::AttributeRecord* alpha = base.attribute("alpha");
  if (alpha != nullptr && !alpha->reals.empty()) scale *= alpha->reals[0];
  if (scale != 1) {
    const std::string factor = add("scale", "Constant", {});
    const onnx::TensorRecord value{.value = Tensor::scalar(layer.dtype, scale), .edited = true};
    nodes.back().attributes = {{.name = "value", .kind = onnx::AttributeRecord::kTensor, .tensor = value}};
    narrow = add("scaled", "Mul", {narrow, factor});
  }
  add("sum", "Add", {base.outputs[0], add("up", "MatMul", {narrow, add("B", "Transpose", {target.upName()})})});
  nodes.back().outputs = {layer.output};
  return nodes;
}

void removeBranches(onnx::Model& model, const LoraTargets& targets) {
  LayerIndex index;
  std::set<std::string> factors;
  for (const LoraTarget& target : targets) {
    for (const LinearLayer& layer : target.layers) index.add(target, renamed(layer));
    factors.insert({target.downName(), target.upName()});
  }
  editGraphs(model.graph, [&](GraphRecord& graph) {
    std::vector<NodeRecord> kept;
    for (auto node = graph.nodes.begin(); node != graph.nodes.end(); ++node) {
      kept.push_back(*node);
      if (index.find(*node) == nullptr) continue;
      node = std::find_if(node, graph.nodes.end(), [](const NodeRecord& next) { return next.type == "Add"; });
      kept.back().outputs = node->outputs;
    }
    graph.nodes = std::move(kept);
  });
  std::erase_if(model.graph.initializers, [&](const auto& tensor) { return factors.contains(tensor.name); });
  std::erase_if(model.graph.inputs, [&](const auto& input) { return factors.contains(input.name); });
}

/// weight + scale * left right. T is the type that `dtype` stands for.
template <class T>
Tensor plusProduct(const Tensor& weight, const Tensor& left, const Tensor& right, double scale, DType dtype) {
  Tensor sum({dtype, weight.shape()});
  std::ranges::copy(weight.converted(dtype).bytes(), sum.data());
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
    for (int64_t column = 0; column < columns; ++column) elements[column] += static_cast<T>(changes[column]);
  }
  return sum;
}

/// In the weight's own orientation and dtype.
Tensor mergedWeight(const GraphRecord& graph, const LoraTarget& target, double scale) {
  const Tensor& weight = graph.storedTensor(target.layers[0].weight)->value;
  Tensor left = graph.storedTensor(target.upName())->value;
  Tensor right = graph.storedTensor(target.downName())->value;
  if (!target.layers[0].isStoredByOutput) left = std::exchange(right, left.transposed({1, 0})).transposed({1, 0});
  Tensor merged = weight.dtype() == DType::F64
                      ? plusProduct<double>(weight, left, right, scale, DType::F64)
                      : plusProduct<float>(weight, left, right, scale, DType::F32).converted(weight.dtype());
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
        operand = editor.addInitializer(target.name + ".merged", value.converted(layer->dtype));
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
    factors[target.upName()] = Tensor({layer.dtype, {layer.outputWidth, rank_}});
  }
  return factors;
}

void Lora::attach(onnx::Model& model, const NamedTensors& factors) const {
  onnx::Editor editor(model);
  LayerIndex index;
  for (const LoraTarget& target : targets_) {
    for (const std::string& name : {target.downName(), target.upName()}) {
      editor.addInitializerRecord({.name = name, .value = factors.at(name)});
    }
    for (const LinearLayer& layer : target.layers) index.add(target, layer);
  }
  editGraphs(model.graph, [&](GraphRecord& graph) {
    for (NodeRecord& node : std::exchange(graph.nodes, {})) {
      if (const LayerIndex::Entry* entry = index.find(node)) {
        std::ranges::move(withBranch(node, *entry->target, entry->layer, scale_), back_inserter(graph.nodes));
      } else {
        graph.nodes.push_back(std::move(node));
      }
    }
  });
}

void Lora::merge(onnx::Model& model, const std::function<void(const std::string&)>& notice) const {
  LoraTargets targets = targets_;
  const size_t quantised = std::erase_if(
      targets, [](const LoraTarget& target) { return std::ranges::any_of(target.layers, &LinearLayer::isQuantised); });
  if (quantised > 0) {
    notice(fmt::format(
        "Merging into a quantised weight would lose precision, so LoRA stays as nodes beside {} of them.", quantised));
  }
  std::vector<Tensor> merged;
  for (const LoraTarget& target : targets) {
    merged.push_back(mergedWeight(model.graph, target, scale_));
    for (const auto& [path, file] : model.files) file->releasePages();
  }
  removeBranches(model, targets);

  const onnx::Model unmerged = model;
  const TensorUses uses(unmerged, unmerged.graph.outputNames());
  for (size_t i = 0; i < targets.size(); ++i) {
    const std::string& weight = targets[i].layers[0].weight;
    if (isOnlyReader(targets[i], uses)) {
      onnx::TensorRecord& record = *model.graph.storedTensor(weight);
      record.value = merged[i];
      record.edited = true;
    } else {
      notice(fmt::format("Other nodes read \"{}\" too, so its linear layer gets a merged weight of its own.", weight));
      untie(model, targets[i], merged[i]);
    }
  }
}

}  // namespace onnxfit
