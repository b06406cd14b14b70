#include "model/linear_layers.h"

#include <algorithm>

#include "base/error.h"
#include "model/head.h"
#include "model/tensor_uses.h"
#include "onnx/packed.h"

namespace onnxfit {
namespace {

using onnx::Definition;
using onnx::NameIndex;
using onnx::NodeRecord;

/// An operand that is a stored tensor in some form.
struct Operand {
  std::string weight;
  TensorType type;
  bool isTransposed = false;
  bool isQuantised = false;
};

/// `followsScales` is off for the scale of a quantised weight, of which only the dtype matters.
std::optional<Operand> traceOperand(Definition tensor, bool followsScales = true) {
  std::vector<Definition> steps;
  while (tensor.is({"Identity", "Transpose", "Cast", "QuantizeLinear", "DequantizeLinear"})) {
    tensor = steps.emplace_back(tensor).operand(0);
  }
  if (tensor.stored == nullptr || !tensor.scope->isOutermost()) return std::nullopt;
  Operand operand{std::string(tensor.name), onnx::fourBitType(*tensor.stored).value_or(tensor.stored->value.type())};
  std::ranges::reverse(steps);
  for (const Definition& step : steps) {
    const onnx::AttributeRecord* order = step.node->attribute("perm");
    if (step.is({"Transpose"}) && (order == nullptr || order->ints != Ints{0, 1})) {
      operand.isTransposed = !operand.isTransposed;
      std::ranges::reverse(operand.type.shape);
    } else if (step.is({"Cast"})) {
      operand.isQuantised |= !isFloat(operand.type.dtype);
      operand.type.dtype = onnx::dtypeOfCode(step.node->integer("to", 0)).value_or(DType::Bool);
    } else if (step.is({"DequantizeLinear"})) {
      const std::optional<Operand> scale = followsScales ? traceOperand(step.operand(1), false) : std::nullopt;
      operand.type.dtype = scale ? scale->type.dtype : DType::F32;
      operand.isQuantised = true;
    }
  }
  return operand;
}

std::optional<LinearLayer> describeLayer(const NameIndex& scope, const NodeRecord& node) {
  const std::string type = node.qualifiedType();
  const bool isPacked =
      node.is({"MatMulNBits", "MatMulBnb4"}) && node.inputs.size() > 2 && node.integer("transB", 1) != 0;
  const bool isAttention = type == "com.microsoft.Attention";
  if (type != "MatMul" && type != "Gemm" && !isPacked && !isAttention) return std::nullopt;
  if (node.inputs.size() < 2 || node.outputs.empty()) return std::nullopt;
  std::optional<Operand> operand = traceOperand(scope.find(node.inputs[1]));
  if (!operand) return std::nullopt;
  if (isPacked) {
    const std::optional<Operand> scales = traceOperand(scope.find(node.inputs[2]));
    const int64_t bytes = operand->type.bytes();
    operand->type = {scales ? scales->type.dtype : DType::F32, {node.integer("K", 0), node.integer("N", 0)}};
    // K and N size the factors, so the stored bits must bear them out.
    if (operand->type.size() > 8 * bytes) return std::nullopt;
  }
  const Shape& shape = operand->type.shape;
  if (shape.size() != 2 || !isFloat(operand->type.dtype) || std::ranges::min(shape) < 1) return std::nullopt;
  const bool readsTransposed = !isPacked && node.integer("transB", 0) != 0;
  return LinearLayer{.output = node.outputs[0],
                     .operand = node.inputs[1],
                     .weight = operand->weight,
                     .aliases = {node.name, sourceName({&node, 1}, Tensor())},
                     .inputWidth = shape[readsTransposed ? 1 : 0],
                     .outputWidth = shape[readsTransposed ? 0 : 1],
                     .dtype = operand->type.dtype,
                     .isStoredByOutput = operand->isTransposed != readsTransposed,
                     .isQuantised = operand->isQuantised || isPacked,
                     .isInsideAttention = isAttention};
}

void collectLayers(const NameIndex& scope, const onnx::Names& outputs, std::vector<LinearLayer>& layers) {
  const std::vector<bool> needed = scope.graph().nodesNeededFor(outputs);
  const QkvFinder finder(scope);
  for (size_t i = 0; i < needed.size(); ++i) {
    const NodeRecord& node = scope.graph().nodes[i];
    if (std::optional<LinearLayer> layer = describeLayer(scope, node)) {
      layer->isNeeded = needed[i];
      layer->parts = finder.partsOf(node, layer->outputWidth);
      layers.push_back(*std::move(layer));
    }
    for (const onnx::AttributeRecord& attribute : node.attributes) {
      if (!attribute.graph) continue;
      collectLayers(NameIndex(*attribute.graph, &scope), needed[i] ? attribute.graph->outputNames() : onnx::Names(),
                    layers);
    }
  }
}

/// A merged decoder has a last layer in each branch of an If.
void markLastLayers(const NameIndex& scope, const std::string& output, std::vector<LinearLayer>& layers) {
  const Definition result = scope.find(output);
  if (const NodeRecord* last = findLastLayer(result)) {
    for (LinearLayer& layer : layers) layer.isLast |= layer.is(*last);
  }
  if (!result.is({"If"}) || result.scope != &scope) return;
  const size_t position = std::ranges::find(result.node->outputs, output) - result.node->outputs.begin();
  for (const onnx::AttributeRecord& attribute : result.node->attributes) {
    if (!attribute.graph || position >= attribute.graph->outputs.size()) continue;
    markLastLayers(NameIndex(*attribute.graph, &scope), attribute.graph->outputs[position].name, layers);
  }
}

}  // namespace

std::vector<LinearLayer> findLinearLayers(const onnx::Model& model, const onnx::Names& outputs) {
  std::vector<LinearLayer> layers;
  within(model.path, [&] {
    const NameIndex scope(model.graph);
    collectLayers(scope, outputs, layers);
    for (const std::string& output : outputs) markLastLayers(scope, output, layers);
  });
  return layers;
}

}  // namespace onnxfit
