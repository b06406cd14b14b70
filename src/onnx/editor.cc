#include "onnx/editor.h"

#include <algorithm>

#include "base/error.h"

namespace onnxfit::onnx {
namespace {

/// Drops what is declared about tensors that are gone.
void pruneDeclarations(GraphRecord& graph) {
  const std::set<std::string> defined = graph.definedNames();
  const auto isGone = [&](const ValueRecord& value) { return !defined.contains(value.name); };
  std::erase_if(graph.outputs, isGone);
  std::erase_if(graph.intermediates, isGone);
}

std::set<std::string> namesUsedBy(const GraphRecord& graph, const Names& roots) {
  std::set<std::string> used(roots.begin(), roots.end());
  const std::vector<bool> needed = graph.nodesNeededFor(roots);
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    for (const std::string& name : graph.nodes[i].usedNames()) used.insert(name);
    used.insert(graph.nodes[i].outputs.begin(), graph.nodes[i].outputs.end());
  }
  used.erase("");
  return used;
}

/// A batch norm stays as it is if a node reads the statistics that it returns, or if they are among `results`.
void switchNodesToInference(GraphRecord& graph, const Names& results) {
  std::set<std::string> used(results.begin(), results.end());
  for (const NodeRecord& node : graph.nodes) {
    for (const std::string& name : node.usedNames()) used.insert(name);
  }
  for (NodeRecord& node : graph.nodes) {
    const std::string type = node.qualifiedType();
    if (type == "Dropout" && node.inputs.size() == 3) {
      node.inputs.resize(node.inputs[1].empty() ? 1 : 2);
    } else if (type == "BatchNormalization" && !node.outputs.empty() &&
               std::none_of(node.outputs.begin() + 1, node.outputs.end(),
                            [&](const std::string& name) { return used.contains(name); })) {
      std::erase_if(node.attributes, [](const AttributeRecord& item) {
        return item.name == "training_mode" && (item.ints != Ints{0} || !item.reference.empty());
      });
      for (size_t i = 1; i < node.outputs.size(); ++i) {
        std::erase_if(graph.intermediates, [&](const ValueRecord& value) { return value.name == node.outputs[i]; });
      }
      node.outputs.resize(1);
    }
    node.editSubgraphs([](GraphRecord& body) { switchNodesToInference(body, body.outputNames()); });
  }
}

}  // namespace

std::string Editor::freshName(const std::string& wish) {
  std::string name = wish;
  for (int number = 2; !taken_.insert(name).second; ++number) name = fmt::format("{}_{}", wish, number);
  return name;
}

void Editor::addInitializerRecord(TensorRecord record) {
  // Until IR version 4, every initializer had to be a graph input too.
  if (model_.irVersion < 4) {
    std::vector<Dimension> shape;
    for (int64_t size : record.value.shape()) shape.push_back({.size = size});
    graph_.inputs.push_back({.name = record.name, .dtype = record.value.dtype(), .shape = shape});
  }
  record.edited = true;
  graph_.initializers.push_back(std::move(record));
}

std::string Editor::addInitializer(const std::string& wish, const Tensor& value) {
  addInitializerRecord({.name = freshName(wish), .value = value});
  return graph_.initializers.back().name;
}

std::string Editor::addNode(const std::string& wish, std::string type, Names inputs,
                            std::vector<AttributeRecord> attributes) {
  std::string output = freshName(wish);
  std::string name = output;
  while (std::ranges::count(graph_.nodes, name, &NodeRecord::name) > 0) name += "_";
  graph_.nodes.push_back({.name = name,
                          .type = std::move(type),
                          .inputs = std::move(inputs),
                          .outputs = {output},
                          .attributes = std::move(attributes)});
  return output;
}

std::string Editor::addNodeWithAxes(const std::string& wish, std::string type, const std::string& input,
                                    const Ints& axes, int64_t inputSinceOpset,
                                    std::vector<AttributeRecord> attributes) {
  Names inputs = {input};
  if (model_.opset() >= inputSinceOpset) {
    inputs.push_back(addInitializer(wish + "_axes", Tensor::ofInts({DType::I64, {std::ssize(axes)}}, axes)));
  } else {
    attributes.push_back(intsAttribute("axes", axes));
  }
  return addNode(wish, std::move(type), std::move(inputs), std::move(attributes));
}

std::string Editor::renameAside(const std::string& name, const std::string& wish) {
  if (graph_.producerOf(name) == nullptr) reject("the name \"{}\" is needed, but an input or weight has it", name);
  std::string fresh = freshName(wish);
  rename(graph_, {{name, fresh}});
  taken_.erase(name);
  return fresh;
}

void Editor::removeFrom(const std::string& name, const Names& keep) {
  std::set<std::string> downstream = {name};
  for (const NodeRecord& node : graph_.nodes) {
    if (std::ranges::any_of(node.usedNames(), [&](const std::string& used) { return downstream.contains(used); })) {
      downstream.insert(node.outputs.begin(), node.outputs.end());
    }
  }
  Names kept = keep;
  for (const std::string& output : graph_.outputNames()) {
    if (!downstream.contains(output)) kept.push_back(output);
  }
  std::set<std::string> doomed = namesUsedBy(graph_, {downstream.begin(), downstream.end()});
  for (const std::string& used : namesUsedBy(graph_, kept)) doomed.erase(used);
  for (const ValueRecord& input : graph_.requiredInputs()) doomed.erase(input.name);
  std::erase_if(graph_.nodes, [&](const NodeRecord& node) {
    return std::ranges::any_of(node.usedNames(), [&](const std::string& used) { return doomed.contains(used); }) ||
           std::ranges::any_of(node.outputs, [&](const std::string& output) { return doomed.contains(output); });
  });
  std::erase_if(graph_.initializers, [&](const TensorRecord& tensor) { return doomed.contains(tensor.name); });
  std::erase_if(graph_.inputs, [&](const ValueRecord& input) { return doomed.contains(input.name); });
  pruneDeclarations(graph_);
  taken_ = graph_.definedNames();
}

void Editor::materialiseAlias(TensorRecord alias) {
  std::erase_if(graph_.nodes, [&](const NodeRecord& node) { return node.outputs == Names{alias.name}; });
  addInitializerRecord(std::move(alias));
}

void rename(GraphRecord& graph, const std::map<std::string, std::string>& newNames) {
  const auto update = [&](std::string& name) {
    if (const auto found = newNames.find(name); found != newNames.end()) name = found->second;
  };
  for (NodeRecord& node : graph.nodes) {
    std::ranges::for_each(node.inputs, update);
    std::ranges::for_each(node.outputs, update);
    node.editSubgraphs([&](GraphRecord& body) {
      std::map<std::string, std::string> outer = newNames;
      for (const std::string& own : body.definedNames()) outer.erase(own);
      rename(body, outer);
    });
  }
  for (auto* values : {&graph.inputs, &graph.outputs, &graph.intermediates})
    std::ranges::for_each(*values, update, &ValueRecord::name);
  for (TensorRecord& tensor : graph.initializers) {
    tensor.edited |= newNames.contains(tensor.name);
    update(tensor.name);
  }
}

void switchToInference(Model& model) {
  // Statistics among the model's outputs are dropped. Those that a function returns stay, since its caller reads them.
  switchNodesToInference(model.graph, {});
  pruneDeclarations(model.graph);
  for (FunctionRecord& function : model.functions) switchNodesToInference(function.body, function.body.outputNames());
}

}  // namespace onnxfit::onnx
