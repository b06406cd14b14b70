#include "parallel/stages.h"

#include <algorithm>
#include <limits>

#include "ir/builder.h"
#include "parallel/dependence.h"

namespace onnxfit {
namespace {

// These costs are in units of one multiplication or addition of a matmul, on a CPU.
constexpr double kPerByteWritten = 4;
constexpr double kPerByteUpdated = 40;
constexpr double kPerByteSent = 40;

/// The States behind a parameter.
std::vector<const Node*> statesBehind(Value parameter, std::vector<bool>& isSeen) {
  std::vector<const Node*> states;
  for (Values pending = {parameter}; !pending.empty();) {
    const Node& node = pending.back().node();
    pending.pop_back();
    if (isSeen[node.id]) continue;
    isSeen[node.id] = true;
    if (node.op == Op::State) states.push_back(&node);
    pending.insert(pending.end(), node.operands.begin(), node.operands.end());
  }
  return states;
}

/// The nodes from one that first reads some weights, up to the next node that does.
struct Layer {
  std::vector<std::string> weights;
  double weightBytes = 0;
  double cost = 0;
  double bytesEntering = 0;  ///< From earlier layers, for this or later ones.
};

std::vector<Layer> findLayers(const Graph& graph, const StageCosts& costs) {
  const Dependence dependence(graph);
  std::vector<Layer> layers;
  std::vector<bool> isSeen(graph.nodes().size());
  std::vector<bool> hasGradient(graph.nodes().size());
  std::vector<size_t> reachedLayer(graph.valueCount());
  for (const Node* node : graph.nodes()) {
    hasGradient[node->id] = node->op == Op::State && costs.trains(node->attributes.text("name"));
    for (Value operand : node->operands)
      hasGradient[node->id] = hasGradient[node->id] || hasGradient[operand.node().id];
    if (!dependence.isActivation(node->result())) continue;

    Layer next;
    for (Value operand : node->operands) {
      if (!dependence.isParameter(operand)) continue;
      for (const Node* state : statesBehind(operand, isSeen)) {
        const auto bytes = static_cast<double>(state->types[0].bytes());
        next.weights.push_back(state->attributes.text("name"));
        next.weightBytes += bytes;
        if (hasGradient[state->id]) next.cost += kPerByteUpdated * bytes / static_cast<double>(costs.microBatches);
      }
    }
    if (!next.weights.empty()) layers.push_back(std::move(next));
    if (isView(node->op)) continue;

    const double forward = costs.operations(*node) + kPerByteWritten * static_cast<double>(node->types[0].bytes());
    layers.back().cost += (hasGradient[node->id] ? 3 : 1) * forward;
    for (Value result : node->results()) reachedLayer[result.id()] = layers.size() - 1;
    for (Value operand : node->operands) {
      const Value sent = storageOf(operand);
      for (size_t& at = reachedLayer[sent.id()]; dependence.isActivation(sent) && at + 1 < layers.size();) {
        layers[++at].bytesEntering += static_cast<double>(sent.type().bytes());
      }
    }
  }
  return layers;
}

/// The first layer of each stage, and then the number of layers.
Ints balance(const std::vector<Layer>& layers, int64_t stages, double perByteSent) {
  const int64_t count = std::ssize(layers);
  std::vector<double> before = {0};
  for (const Layer& layer : layers) before.push_back(before.back() + layer.cost);
  const auto traffic = [&](int64_t cut) { return cut < count ? perByteSent * layers[cut].bytesEntering : 0; };

  // For each number of layers: the slowest stage's cost, and the cuts, if the stages so far take just those.
  std::vector<std::pair<double, Ints>> best(count + 1, {std::numeric_limits<double>::infinity(), {}});
  best[0] = {0, {0}};
  for (int64_t stage = 0; stage < stages; ++stage) {
    for (int64_t end = count; end > stage; --end) {
      const auto slowest = [&](int64_t first) {
        return std::max(best[first].first, before[end] - before[first] + traffic(first) + traffic(end));
      };
      const int64_t first = stage == 0 ? 0 : std::ranges::min(range(stage, end), {}, slowest);
      best[end] = {slowest(first), joined(best[first].second, {end})};
    }
  }
  return best[count].second;
}

StageChoice cut(const std::vector<Layer>& layers, int64_t stages, double perByteSent) {
  StageChoice choice{.stages = std::min(stages, std::ssize(layers))};
  const Ints cuts = balance(layers, choice.stages, perByteSent);
  Layer all;
  Layer fullest;
  for (int64_t stage = 0; stage < choice.stages; ++stage) {
    Layer own;
    for (int64_t layer = cuts[stage]; layer < cuts[stage + 1]; ++layer) {
      for (const std::string& name : layers[layer].weights) choice.plan.homes[name] = stage;
      own.cost += layers[layer].cost;
      own.weightBytes += layers[layer].weightBytes;
    }
    all.cost += own.cost;
    all.weightBytes += own.weightBytes;
    fullest.cost = std::max(fullest.cost, own.cost);
    fullest.weightBytes = std::max(fullest.weightBytes, own.weightBytes);
  }
  choice.savedShare = 1 - std::min(fullest.cost / all.cost, fullest.weightBytes / all.weightBytes);
  return choice;
}

}  // namespace

StageChoice chooseStages(const Graph& forward, int64_t stages, const StageCosts& costs) {
  const std::vector<Layer> layers = findLayers(forward, costs);
  if (layers.empty()) return {};
  // Where traffic outweighs the work, the quickest cut leaves a stage almost empty, which defeats a pipeline.
  const StageChoice quickest = cut(layers, stages, kPerByteSent);
  const StageChoice evenest = cut(layers, stages, 0);
  return 2 * quickest.savedShare >= evenest.savedShare ? quickest : evenest;
}

StagePlan followPinnedNodes(const Graph& forward, std::map<std::string, int64_t> pinned) {
  StagePlan plan{.pinned = std::move(pinned)};
  std::vector<bool> isSeen(forward.nodes().size());
  for (const Node* node : forward.nodes()) {
    if (isLeaf(node->op) || isView(node->op) || !plan.pinned.contains(node->origin)) continue;
    for (const Node* state : statesBehind(node->result(), isSeen)) {
      plan.homes[state->attributes.text("name")] = plan.pinned.at(node->origin);
    }
  }
  return plan;
}

}  // namespace onnxfit
