#include "model/lora_targets.h"

#include <algorithm>

#include "base/error.h"
#include "base/glob.h"

namespace onnxfit {
namespace {

using onnx::NodeRecord;

constexpr const char* kQuantisationCure =
    "Use the float model, or one in which only the weights are quantised (DequantizeLinear or MatMulNBits), and "
    "quantise the rest after tuning.";

/// Visits the nodes that `outputs` need in order, and those of a subgraph before the node that holds it.
void forEachNeededNode(const onnx::GraphRecord& graph, const onnx::Names& outputs,
                       const std::function<void(const NodeRecord&)>& visit) {
  const std::vector<bool> needed = graph.nodesNeededFor(outputs);
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    for (const onnx::AttributeRecord& attribute : graph.nodes[i].attributes) {
      if (attribute.graph) forEachNeededNode(*attribute.graph, attribute.graph->outputNames(), visit);
    }
    visit(graph.nodes[i]);
  }
}

void refuseIntegerLayers(const onnx::Model& model, const onnx::Names& outputs) {
  forEachNeededNode(model.graph, outputs, [&](const NodeRecord& node) {
    if (node.type != "MatMulInteger" && node.type != "QLinearMatMul") return;
    reject("{}: --lora cannot train through {}, which works on rounded activations. {}", model.path, node.describe(),
           kQuantisationCure);
  });
}

/// The layers before such a node would get no gradient, or only that of a residual path.
void refuseRoundingAfter(const LoraTargets& targets, const onnx::Model& model, const onnx::Names& outputs) {
  std::set<std::string> changed;
  for (const LoraTarget& target : targets) {
    for (const LinearLayer& layer : target.layers) changed.insert(layer.output);
  }
  forEachNeededNode(model.graph, outputs, [&](const NodeRecord& node) {
    onnx::Names read = node.type == "Shape" ? onnx::Names() : node.usedNames();
    for (const onnx::AttributeRecord& attribute : node.attributes) {
      if (attribute.graph) std::ranges::move(attribute.graph->outputNames(), back_inserter(read));
    }
    if (std::ranges::none_of(read, [&](const std::string& name) { return changed.contains(name); })) return;
    if (node.type == "QuantizeLinear" || node.type == "DynamicQuantizeLinear") {
      reject("{}: --lora cannot train through {}, which rounds activations. {}", model.path, node.describe(),
             kQuantisationCure);
    }
    changed.insert(node.outputs.begin(), node.outputs.end());
  });
}

bool matches(const LoraTarget& target, const std::string& glob) {
  const auto fits = [&](const std::string& name) { return !name.empty() && matchesGlob(glob, name); };
  return std::ranges::any_of(target.layers, [&](const LinearLayer& layer) {
    return fits(layer.weight) || std::ranges::any_of(layer.aliases, fits);
  });
}

void keepMatching(LoraTargets& targets, const onnx::Names& globs) {
  onnx::Names known;
  for (const LoraTarget& target : targets) {
    const LinearLayer& layer = target.layers[0];
    known.push_back(layer.aliases.back().empty() ? layer.weight : layer.aliases.back());
  }
  for (const std::string& glob : globs) {
    if (std::ranges::none_of(targets, [&](const LoraTarget& target) { return matches(target, glob); })) {
      reject("--lora-target \"{}\" matches no linear layer of the model. They are {}.", glob, quotedList(known));
    }
  }
  std::erase_if(targets, [&](const LoraTarget& target) {
    return std::ranges::none_of(globs, [&](const std::string& glob) { return matches(target, glob); });
  });
}

}  // namespace

LoraTargets possibleLoraTargets(const onnx::Model& model, const onnx::Names& outputs) {
  std::set<std::string> taken = model.graph.definedNames();
  std::map<std::pair<std::string, bool>, size_t> places;
  LoraTargets targets;
  for (LinearLayer& layer : findLinearLayers(model, outputs)) {
    const auto [place, isNew] = places.try_emplace({layer.weight, layer.isStoredByOutput}, targets.size());
    if (isNew) {
      LoraTarget& target = targets.emplace_back(LoraTarget{layer.weight});
      for (int number = 2; taken.contains(target.downName()) || taken.contains(target.upName()); ++number) {
        target.name = fmt::format("{}_{}", layer.weight, number);
      }
      taken.insert(target.downName());
    }
    targets[place->second].layers.push_back(std::move(layer));
  }
  return targets;
}

LoraTargets chooseLoraTargets(const onnx::Model& model, const onnx::Names& outputs, const onnx::Names& globs,
                              const onnx::Names& head) {
  LoraTargets targets = possibleLoraTargets(model, outputs);
  std::erase_if(targets, [&](const LoraTarget& target) {
    const std::string& weight = target.layers[0].weight;
    const bool isEarlierFactor = weight.ends_with(".lora_A") || weight.ends_with(".lora_B");
    return std::ranges::none_of(target.layers, &LinearLayer::isNeeded) || isEarlierFactor ||
           std::ranges::count(head, weight) > 0;
  });
  if (globs.empty() || targets.empty()) refuseIntegerLayers(model, outputs);
  if (targets.empty()) {
    reject(
        "{}: --lora finds no linear layer, which is a MatMul, Gemm or MatMulNBits on a stored matrix, outside any "
        "function. Choose the weights to train with --train instead.",
        model.path);
  }
  const auto isLast = [](const LoraTarget& target) { return std::ranges::all_of(target.layers, &LinearLayer::isLast); };
  if (!globs.empty()) {
    keepMatching(targets, globs);
  } else if (!std::ranges::all_of(targets, isLast)) {
    std::erase_if(targets, isLast);
  }
  refuseRoundingAfter(targets, model, outputs);
  return targets;
}

}  // namespace onnxfit
