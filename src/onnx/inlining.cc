#include "onnx/inlining.h"

#include <algorithm>

#include "base/error.h"
#include "onnx/functions.h"

namespace onnxfit::onnx {
namespace {

/// Gives the tensors of a function's body the names that they have in one call.
struct Renaming {
  std::string prefix;                         ///< For the body's own tensors.
  std::map<std::string, std::string> actual;  ///< For its inputs and outputs.

  void apply(std::string& name) const {
    if (!name.empty()) name = actual.contains(name) ? actual.at(name) : prefix + name;
  }

  void apply(GraphRecord& graph) const {
    for (ValueRecord& input : graph.inputs) apply(input.name);
    for (ValueRecord& output : graph.outputs) apply(output.name);
    for (TensorRecord& initializer : graph.initializers) apply(initializer.name);
    for (NodeRecord& node : graph.nodes) {
      for (std::string& input : node.inputs) apply(input);
      for (std::string& output : node.outputs) apply(output);
      node.editSubgraphs([&](GraphRecord& subgraph) { apply(subgraph); });
    }
  }
};

/// The nodes that compute what `call` does.
std::vector<NodeRecord> nodesOfCall(const FunctionRecord& function, const NodeRecord& call, std::string prefix) {
  GraphRecord body = bodyOfCall(function, call);
  if (call.inputs.size() > body.inputs.size()) {
    reject("{}: its body takes {} inputs, but is given {}", call.describe(), body.inputs.size(), call.inputs.size());
  }
  if (call.outputs.size() > body.outputs.size()) {
    reject("{}: the function has only {} outputs", call.describe(), body.outputs.size());
  }
  Renaming renaming{std::move(prefix)};
  for (size_t i = 0; i < body.inputs.size(); ++i) {
    renaming.actual[body.inputs[i].name] = i < call.inputs.size() ? call.inputs[i] : "";
  }
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    if (!call.outputs[i].empty()) renaming.actual.emplace(body.outputs[i].name, call.outputs[i]);
  }
  renaming.apply(body);
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    // A function may return one of its inputs, or one tensor twice.
    if (call.outputs[i].empty() || call.outputs[i] == body.outputs[i].name) continue;
    body.nodes.push_back({.type = "Identity", .inputs = {body.outputs[i].name}, .outputs = {call.outputs[i]}});
  }
  // The call's name is the one that the user can find in the file.
  for (NodeRecord& node : body.nodes) {
    node.name = call.name;
    node.modulePath = call.modulePath;
  }
  return std::move(body.nodes);
}

class Inliner {
 public:
  explicit Inliner(const Model& model) : model_(model) {}

  std::vector<NodeRecord> inlined(std::vector<NodeRecord> nodes) {
    std::vector<NodeRecord> result;
    for (NodeRecord& node : nodes) {
      ++nodes_;
      if (const FunctionRecord* function = model_.functionCalledBy(node)) {
        const std::string prefix = fmt::format("onnxfit::call{}/", nodes_);
        std::ranges::move(inlined(nodesOfCall(*function, node, prefix)), back_inserter(result));
      } else {
        node.editSubgraphs([&](GraphRecord& graph) { graph.nodes = inlined(std::move(graph.nodes)); });
        result.push_back(std::move(node));
      }
    }
    return result;
  }

 private:
  const Model& model_;
  int64_t nodes_ = 0;
};

}  // namespace

Model withCallsInlined(const Model& model) {
  Model copy = model;
  if (model.functions.empty()) return copy;
  copy.graph.nodes = within(model.path, [&] { return Inliner(model).inlined(std::move(copy.graph.nodes)); });
  // ONNX requires a function's operators to mean the same under the model's opsets as under its own.
  for (const FunctionRecord& function : model.functions)
    copy.opsets.insert(function.opsets.begin(), function.opsets.end());
  copy.functions.clear();
  return copy;
}

}  // namespace onnxfit::onnx
