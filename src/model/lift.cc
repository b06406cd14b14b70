#include "model/lift.h"

#include <algorithm>

#include "model/grid.h"
#include "model/tensor_uses.h"
#include "onnx/editor.h"

namespace onnxfit {
namespace {

using onnx::GraphRecord;
using onnx::NodeRecord;
using onnx::TensorRecord;

class Lifter {
 public:
  explicit Lifter(const onnx::Model& model) : original_(model), uses_(original_, model.graph.outputNames()) {
    countDefinitions(model.graph);
  }

  /// What has been taken out of subgraphs, under the names that they now read.
  std::vector<TensorRecord>& lifted() { return lifted_; }

  void liftFromSubgraphsOf(GraphRecord& graph) {
    for (NodeRecord& node : graph.nodes) node.editSubgraphs([&](GraphRecord& body) { liftFrom(body); });
  }

 private:
  void countDefinitions(const GraphRecord& graph) {
    for (const std::string& name : graph.definedNames()) ++definitions_[name];
    for (const NodeRecord& node : graph.nodes) {
      for (const onnx::AttributeRecord& attribute : node.attributes) {
        if (attribute.graph) countDefinitions(*attribute.graph);
      }
    }
  }

  bool isWeight(const std::string& name, const TensorRecord& tensor) const {
    if (findQuantisedUse(uses_, name, tensor).grid) return true;
    return tensor.unsupported.empty() && isFloat(tensor.value.dtype()) &&
           uses_.judge(name, tensor.value, uses_.directUses(name)).kind != TensorKind::Constant;
  }

  /// Branches may use one name twice. Equal values under it are one weight.
  std::string lift(const std::string& name, TensorRecord tensor, bool keepsName) {
    for (auto [other, end] = liftedByName_.equal_range(name); other != end; ++other) {
      if (lifted_[other->second].value == tensor.value) return lifted_[other->second].name;
    }
    tensor.name = name;
    for (int number = 1; !keepsName && definitions_[tensor.name]++ > 0; ++number) {
      tensor.name = fmt::format("{}_{}", name, number);
    }
    liftedByName_.emplace(name, lifted_.size());
    return lifted_.emplace_back(std::move(tensor)).name;
  }

  void liftFrom(GraphRecord& body) {
    liftFromSubgraphsOf(body);
    for (const std::string& name : body.definedNames()) {
      const TensorRecord* tensor = body.storedTensor(name);
      const bool isArgument = std::ranges::count(body.inputs, name, &onnx::ValueRecord::name) > 0;
      if (tensor == nullptr || isArgument || !isWeight(name, *tensor)) continue;
      const bool keepsName = definitions_[name] == 1 && std::ranges::count(body.outputNames(), name) == 0;
      const std::string outer = lift(name, *tensor, keepsName);
      std::erase_if(body.initializers, [&](const TensorRecord& stored) { return stored.name == name; });
      std::erase_if(body.nodes, [&](const NodeRecord& node) { return node.outputs == onnx::Names{name}; });
      if (!keepsName) body.nodes.insert(body.nodes.begin(), {.type = "Identity", .inputs = {outer}, .outputs = {name}});
    }
  }

  const onnx::Model original_;  ///< Keeps alive the subgraphs that `uses_` points into.
  const TensorUses uses_;
  std::map<std::string, int> definitions_;
  std::vector<TensorRecord> lifted_;
  std::multimap<std::string, size_t> liftedByName_;
};

}  // namespace

void liftWeights(onnx::Model& model) {
  Lifter lifter(model);
  lifter.liftFromSubgraphsOf(model.graph);
  onnx::Editor editor(model);
  for (TensorRecord& tensor : lifter.lifted()) editor.addInitializerRecord(std::move(tensor));
}

}  // namespace onnxfit
