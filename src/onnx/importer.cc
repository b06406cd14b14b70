#include "onnx/importer.h"

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "onnx/lowering.h"

namespace onnxfit::onnx {
namespace {

constexpr int64_t kOldestOpset = 7;

Value widened(Value value) { return cast(value, computeType(value.dtype())); }

/// Before opset 7 these broadcast by other rules, or were in training mode unless told otherwise.
bool isLegacyForm(const NodeRecord& node) {
  return node.attribute("broadcast") != nullptr || node.type == "BatchNormalization" || node.type == "Dropout" ||
         node.type == "PRelu";
}

void countUnsupported(const Model& model, const GraphRecord& graph, const Names& outputs,
                      std::map<std::string, int>& counts) {
  const std::vector<bool> needed = graph.nodesNeededFor(outputs);
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    const NodeRecord& node = graph.nodes[i];
    if (findOperator(node.qualifiedType()) == nullptr) ++counts[node.qualifiedType()];
    for (const AttributeRecord& attribute : node.attributes) {
      if (attribute.graph) countUnsupported(model, *attribute.graph, attribute.graph->outputNames(), counts);
    }
  }
}

}  // namespace

DType computeType(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16 ? DType::F32 : dtype; }

std::map<std::string, int> unsupportedOperators(const Model& model, const Names& outputs) {
  std::map<std::string, int> counts;
  countUnsupported(model, model.graph, outputs, counts);
  return counts;
}

Importer::Importer(const Model& model, Graph& graph, ImportSettings settings)
    : model_(model),
      graph_(graph),
      settings_(std::move(settings)),
      main_{model.graph, model.opsets, nullptr, "", {}},
      evaluator_(settings_.leafValue) {}

void Importer::bind(const std::string& name, Value value) { main_.values[name] = widened(value); }

Values Importer::lowerIn(Scope& scope, const Names& names) {
  const std::vector<bool> needed = scope.record.nodesNeededFor(names);
  const auto isKnown = [&](const std::string& name) { return name.empty() || scope.values.contains(name); };
  for (size_t i = 0; i < needed.size(); ++i) {
    const NodeRecord& node = scope.record.nodes[i];
    if (needed[i] && !std::ranges::all_of(node.outputs, isKnown)) {
      within(node.describe(), [&] { lowerNode(scope, node); });
    }
  }
  Values values;
  for (const std::string& name : names) values.push_back(lookUp(scope, name));
  return values;
}

void Importer::lowerNode(Scope& scope, const NodeRecord& record) {
  Values inputs;
  for (const std::string& name : record.inputs) inputs.push_back(name.empty() ? Value() : lookUp(scope, name));
  const OnnxNode node(*this, scope, record, std::move(inputs));
  const Operator* definition = findOperator(record.qualifiedType());
  if (definition == nullptr) reject("this operator is not supported");
  if (record.domain.empty() && node.opset() < kOldestOpset && isLegacyForm(record)) {
    reject("opset {} is too old. Upgrade the file with onnx.version_converter.", node.opset());
  }
  graph_.setOrigin(record.describe());
  const Values results = definition->lower(node);
  for (size_t i = 0; i < record.outputs.size(); ++i) {
    // An output that we do not compute is a fault only if something reads it.
    scope.values[record.outputs[i]] = i < results.size() && results[i] ? widened(results[i]) : Value();
  }
}

Value Importer::lookUp(Scope& scope, const std::string& name) {
  if (const auto found = scope.values.find(name); found != scope.values.end()) {
    if (!found->second) reject("\"{}\" is an output that its operator does not support here", name);
    return found->second;
  }
  const auto stored = std::ranges::find(scope.record.initializers, name, &TensorRecord::name);
  if (stored != scope.record.initializers.end()) {
    if (!stored->unsupported.empty()) reject("{}", stored->unsupported);
    return scope.values[name] = constant(graph_, stored->value.converted(computeType(stored->value.dtype())));
  }
  if (scope.parent == nullptr) reject("nothing before it defines \"{}\". Check the file with onnx.checker.", name);
  return lookUp(*scope.parent, name);
}

}  // namespace onnxfit::onnx
