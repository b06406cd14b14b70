#include "onnx/validation.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "base/limits.h"

namespace onnxfit::onnx {
namespace {

/// An initializer may give an input its default, but no other name is defined twice.
void checkNames(const GraphRecord& graph) {
  const auto define = [](std::unordered_set<std::string_view>& names, const std::string& name, const auto& definer) {
    if (names.insert(name).second) return;
    reject("{} defines \"{}\" a second time. Check the file with onnx.checker.", definer(), name);
  };
  std::unordered_set<std::string_view> inputs;
  std::unordered_set<std::string_view> all;
  for (const ValueRecord& input : graph.inputs) define(inputs, input.name, [] { return "an input"; });
  for (const TensorRecord& tensor : graph.initializers) define(all, tensor.name, [] { return "an initializer"; });
  all.merge(inputs);
  for (const NodeRecord& node : graph.nodes) {
    for (const std::string& name : node.outputs) {
      if (!name.empty()) define(all, name, [&] { return node.describe(); });
    }
  }
}

/// For each node, the nodes that read one of its results, once for each such operand.
std::vector<std::vector<size_t>> readersOf(const std::vector<NodeRecord>& nodes) {
  std::unordered_map<std::string_view, size_t> producers;
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].outputs) {
      if (!name.empty()) producers[name] = i;
    }
  }
  std::vector<std::vector<size_t>> readers(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].usedNames()) {
      if (const auto found = producers.find(name); found != producers.end()) readers[found->second].push_back(i);
    }
  }
  return readers;
}

/// What a part of a model grows to when its calls are inlined. Doubles cannot overflow.
struct Extent {
  double nodes = 0;
  int depth = 0;
  /// Inside a function: the copies that it makes of each of the caller's attributes.
  std::map<std::string_view, double> references;

  void add(const Extent& part, double copies = 1) {
    nodes += copies * part.nodes;
    depth = std::max(depth, part.depth);
    for (const auto& [name, count] : part.references) references[name] += copies * count;
  }
  double copiesOf(std::string_view attribute) const {
    return references.contains(attribute) ? references.at(attribute) : 0;
  }
};

double weightOfBytes(size_t bytes) { return static_cast<double>(bytes) / 1024; }
double weightOfText(const std::string& text) { return weightOfBytes(sizeof(std::string) + text.size()); }

/// Works out extents without inlining anything, in time proportional to the file.
class Surveyor {
 public:
  /// Without a model, calls count as plain nodes.
  explicit Surveyor(const Model* model) : model_(model) {}

  /// `level` is the number of subgraphs and calls around it.
  Extent ofGraph(const GraphRecord& graph, int level) {
    checkDepth(level);
    Extent extent;
    for (const auto* values : {&graph.inputs, &graph.outputs, &graph.intermediates}) {
      for (const ValueRecord& value : *values) extent.nodes += weightOfText(value.name);
    }
    for (const TensorRecord& tensor : graph.initializers) extent.nodes += weightOfText(tensor.name);
    for (const NodeRecord& node : graph.nodes) extent.add(ofNode(node, level));
    checkDepth(extent.depth);
    return extent;
  }

 private:
  static void checkDepth(int depth) {
    if (depth <= kDeepestNesting) return;
    reject("functions and subgraphs nest more than {} deep. Export the model with fewer levels.", kDeepestNesting);
  }

  Extent ofAttribute(const AttributeRecord& attribute, int level) {
    Extent extent = attribute.graph ? ofGraph(*attribute.graph, level + 1) : Extent();
    if (attribute.graph) ++extent.depth;
    extent.nodes += weightOfText(attribute.name) + weightOfBytes(8 * (attribute.ints.size() + attribute.reals.size()));
    for (const std::string& text : attribute.texts) extent.nodes += weightOfText(text);
    if (!attribute.reference.empty()) ++extent.references[attribute.reference];
    return extent;
  }

  /// What an attribute adds to the body of the function that it is given to.
  Extent ofArgument(const AttributeRecord& attribute, const Extent& body, int level) {
    Extent argument = ofAttribute(attribute, level);
    if (argument.depth > 0) argument.depth += body.depth;
    Extent copies;
    copies.add(argument, 1 + body.copiesOf(attribute.name));
    return copies;
  }

  const Extent& ofFunction(const FunctionRecord& function, int level) {
    const auto [known, isNew] = functions_.try_emplace(&function);
    if (!isNew && !known->second) {
      reject("function \"{}\" calls itself, which ONNX forbids. Export the model with a Loop instead.", function.name);
    }
    if (!isNew) return *known->second;
    const Extent body = ofGraph(function.body, level);
    Extent extent = body;
    for (const AttributeRecord& fallback : function.defaults) extent.add(ofArgument(fallback, body, level));
    ++extent.depth;
    return known->second.emplace(std::move(extent));
  }

  Extent ofNode(const NodeRecord& node, int level) {
    Extent extent{.nodes = 1};
    double longestName = 0;
    const auto addName = [&](const std::string& name) {
      extent.nodes += weightOfText(name);
      longestName = std::max(longestName, weightOfText(name));
    };
    for (const std::string* name : {&node.name, &node.type, &node.domain, &node.modulePath}) addName(*name);
    for (const Names* names : {&node.inputs, &node.outputs}) std::ranges::for_each(*names, addName);

    const FunctionRecord* function = model_ != nullptr ? model_->functionCalledBy(node) : nullptr;
    if (function == nullptr) {
      for (const AttributeRecord& attribute : node.attributes) extent.add(ofAttribute(attribute, level));
      return extent;
    }
    const Extent& body = ofFunction(*function, level + 1);
    // The call's names take the place of the body's own.
    extent.add({body.nodes * std::max(longestName, 1.0), body.depth});
    for (const AttributeRecord& attribute : node.attributes) extent.add(ofArgument(attribute, body, level));
    return extent;
  }

  const Model* model_;
  std::map<const FunctionRecord*, std::optional<Extent>> functions_;  ///< Empty while its body is being surveyed.
};

}  // namespace

void sortNodes(GraphRecord& graph) {
  checkNames(graph);
  std::vector<NodeRecord>& nodes = graph.nodes;
  const std::vector<std::vector<size_t>> readers = readersOf(nodes);
  Ints waiting(nodes.size());
  for (const std::vector<size_t>& list : readers) {
    for (const size_t reader : list) ++waiting[reader];
  }
  std::set<size_t> ready;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (waiting[i] == 0) ready.insert(i);
  }
  std::vector<NodeRecord> sorted;
  sorted.reserve(nodes.size());
  while (!ready.empty()) {
    const size_t next = ready.extract(ready.begin()).value();
    sorted.push_back(std::move(nodes[next]));
    for (const size_t reader : readers[next]) {
      if (--waiting[reader] == 0) ready.insert(reader);
    }
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (waiting[i] > 0)
      reject("{} depends on a cycle of nodes. Check the file with onnx.checker.", nodes[i].describe());
  }
  nodes = std::move(sorted);
}

void checkCalls(const Model& model) {
  if (Surveyor(&model).ofGraph(model.graph, 0).nodes <= kMostNodes) return;
  reject("with its functions inlined, the model has more than {} nodes. Export a smaller part of it.", kMostNodes);
}

int64_t weightOf(const GraphRecord& graph) { return static_cast<int64_t>(Surveyor(nullptr).ofGraph(graph, 0).nodes); }

}  // namespace onnxfit::onnx
