#include <algorithm>

#include "onnx/expansion.h"

namespace onnxfit::onnx {
namespace {

/// What has become of the names in an expansion's parts.
class Rewiring {
 public:
  void add(const NodeRecord& part) {
    const NodeRecord& made = part.expansion->parts.at(part.placeInExpansion);
    follow(made.inputs, part.inputs);
    follow(made.outputs, part.outputs);
    ++parts_;
  }

  bool isIntact(const Expansion& expansion) const { return isConsistent_ && parts_ == expansion.parts.size(); }

  NodeRecord appliedTo(NodeRecord node) const {
    for (Names* names : {&node.inputs, &node.outputs}) {
      for (std::string& name : *names) name = now_.contains(name) ? now_.at(name) : name;
    }
    return node;
  }

 private:
  void follow(const Names& before, const Names& after) {
    isConsistent_ &= before.size() == after.size();
    for (size_t i = 0; i < before.size() && isConsistent_; ++i)
      isConsistent_ = now_.try_emplace(before[i], after[i]).first->second == after[i];
  }

  std::map<std::string, std::string> now_;
  size_t parts_ = 0;
  bool isConsistent_ = true;
};

void restoreOriginals(GraphRecord& graph, Model& model) {
  std::map<const Expansion*, Rewiring> rewirings;
  for (NodeRecord& node : graph.nodes) {
    node.editSubgraphs([&](GraphRecord& body) { restoreOriginals(body, model); });
    if (node.expansion) rewirings[node.expansion.get()].add(node);
  }
  if (rewirings.empty()) return;
  const Names outputs = graph.outputNames();
  std::set<std::string> read(outputs.begin(), outputs.end());
  std::vector<NodeRecord> kept;
  for (auto place = graph.nodes.rbegin(); place != graph.nodes.rend(); ++place) {
    NodeRecord node = *place;
    if (const Expansion* expansion = place->expansion.get()) {
      const Rewiring& rewiring = rewirings.at(expansion);
      const bool isLast = node.placeInExpansion + 1 == expansion->parts.size();
      if (isLast && rewiring.isIntact(*expansion)) {
        node = rewiring.appliedTo(expansion->original);
      } else if (!isLast && std::ranges::none_of(node.outputs, [&](const auto& name) { return read.contains(name); })) {
        continue;
      } else if (!node.domain.empty()) {
        model.areOpsetsEdited |= model.opsets.try_emplace(node.domain, 1).second;
      }
    }
    for (const std::string& name : node.usedNames()) read.insert(name);
    kept.push_back(std::move(node));
  }
  graph.nodes.assign(kept.rbegin(), kept.rend());
}

}  // namespace

Model withOriginalsRestored(Model model) {
  restoreOriginals(model.graph, model);
  for (FunctionRecord& function : model.functions) restoreOriginals(function.body, model);
  return model;
}

}  // namespace onnxfit::onnx
