#include "train/linear_layers.h"

#include <algorithm>

#include "onnx/packed.h"
#include "train/head.h"
#include "train/tensor_uses.h"

namespace onnxfit {
namespace {

using onnx::GraphRecord;
using onnx::NodeRecord;

/// A graph, and those around it.
struct Scope {
  const NodeRecord* producerOf(const std::string& name) const {
    const NodeRecord* node = graph.producerOf(name);
    return node != nullptr || parent == nullptr ? node : parent->producerOf(name);
  }
  const GraphRecord& main() const { return parent != nullptr ? parent->main() : graph; }

  const GraphRecord& graph;
  const Scope* parent;
};

/// An operand that is a stored tensor in some form.
struct Operand {
  std::string weight;
  TensorType type;
  bool isTransposed = false;
  bool isQuantised = false;
};

std::optional<Operand> traceOperand(const Scope& scope, const std::string& name) {
  if (const onnx::TensorRecord* stored = scope.main().storedTensor(name)) {
    return Operand{name, onnx::fourBitType(*stored).value_or(stored->value.type())};
  }
  const NodeRecord* node = scope.producerOf(name);
  const std::set<std::string> passing = {"Identity", "Transpose", "Cast", "QuantizeLinear", "DequantizeLinear"};
  if (node == nullptr || node->inputs.empty() || !passing.contains(node->qualifiedType())) return std::nullopt;
  std::optional<Operand> operand = traceOperand(scope, node->inputs[0]);
  if (!operand) return std::nullopt;
  const onnx::AttributeRecord* order = node->attribute("perm");
  if (node->type == "Transpose" && (order == nullptr || order->ints != Ints{0, 1})) {
    operand->isTransposed = !operand->isTransposed;
    std::ranges::reverse(operand->type.shape);
  } else if (node->type == "Cast") {
    operand->isQuantised |= !isFloat(operand->type.dtype);
    operand->type.dtype = onnx::dtypeOfCode(node->integer("to", 0)).value_or(DType::Bool);
  } else if (node->type == "DequantizeLinear" && node->inputs.size() > 1) {
    const std::optional<Operand> scale = traceOperand(scope, node->inputs[1]);
    operand->type.dtype = scale ? scale->type.dtype : DType::F32;
    operand->isQuantised = true;
  }
  return operand;
}

std::optional<LinearLayer> describeLayer(const Scope& scope, const NodeRecord& node) {
  const std::string type = node.qualifiedType();
  const bool isPacked = type == "com.microsoft.MatMulNBits" && node.inputs.size() > 2;
  if ((type != "MatMul" && type != "Gemm" && !isPacked) || node.inputs.size() < 2 || node.outputs.size() != 1) {
    return std::nullopt;
  }
  std::optional<Operand> operand = traceOperand(scope, node.inputs[1]);
  if (!operand) return std::nullopt;
  if (isPacked) {
    const std::optional<Operand> scales = traceOperand(scope, node.inputs[2]);
    operand->type = {scales ? scales->type.dtype : DType::F32, {node.integer("K", 0), node.integer("N", 0)}};
  }
  const Shape& shape = operand->type.shape;
  if (shape.size() != 2 || !isFloat(operand->type.dtype) || std::ranges::min(shape) < 1) return std::nullopt;
  const bool readsTransposed = node.integer("transB", 0) != 0;
  return LinearLayer{.output = node.outputs[0],
                     .operand = node.inputs[1],
                     .weight = operand->weight,
                     .aliases = {node.name, sourceName({&node, 1}, Tensor())},
                     .inputWidth = shape[readsTransposed ? 1 : 0],
                     .outputWidth = shape[readsTransposed ? 0 : 1],
                     .dtype = operand->type.dtype,
                     .isStoredByOutput = operand->isTransposed != readsTransposed,
                     .isQuantised = operand->isQuantised || isPacked};
}

void collectLayers(const Scope& scope, const onnx::Names& outputs, std::vector<LinearLayer>& layers) {
  const std::vector<bool> needed = scope.graph.nodesNeededFor(outputs);
  for (size_t i = 0; i < needed.size(); ++i) {
    const NodeRecord& node = scope.graph.nodes[i];
    if (std::optional<LinearLayer> layer = describeLayer(scope, node)) {
      layer->isNeeded = needed[i];
      layers.push_back(*std::move(layer));
    }
    for (const onnx::AttributeRecord& attribute : node.attributes) {
      if (!attribute.graph) continue;
      collectLayers({*attribute.graph, &scope}, needed[i] ? attribute.graph->outputNames() : onnx::Names(), layers);
    }
  }
}

/// A merged decoder has a last layer in each branch of an If.
void markLastLayers(const GraphRecord& graph, const std::string& output, std::vector<LinearLayer>& layers) {
  if (const NodeRecord* last = findLastLayer(graph, output)) {
    for (LinearLayer& layer : layers) layer.isLast |= layer.is(*last);
  }
  const NodeRecord* choice = graph.producerOf(output);
  if (choice == nullptr || choice->type != "If") return;
  const size_t position = std::ranges::find(choice->outputs, output) - choice->outputs.begin();
  for (const onnx::AttributeRecord& attribute : choice->attributes) {
    if (!attribute.graph || position >= attribute.graph->outputs.size()) continue;
    GraphRecord flat = *attribute.graph;
    std::ranges::copy(graph.initializers, back_inserter(flat.initializers));
    std::ranges::copy_if(graph.nodes, back_inserter(flat.nodes),
                         [&](const NodeRecord& node) { return &node < choice; });
    markLastLayers(flat, flat.outputs[position].name, layers);
  }
}

}  // namespace

std::vector<LinearLayer> findLinearLayers(const onnx::Model& model, const onnx::Names& outputs) {
  std::vector<LinearLayer> layers;
  collectLayers({model.graph, nullptr}, outputs, layers);
  for (const std::string& output : outputs) markLastLayers(model.graph, output, layers);
  return layers;
}

}  // namespace onnxfit
