#include "model/ragged_inputs.h"

#include <algorithm>

#include "base/error.h"
#include "model/roles.h"
#include "onnx/bag_loop.h"

namespace onnxfit {
namespace {

bool isList(const onnx::ValueRecord& input) {
  return input.shape && input.shape->size() == 1 && !input.shape->front().size;
}

std::optional<RaggedGroup> groupOf(const onnx::Model& model, const onnx::BagLoop& loop) {
  // Unless the input lists the end of the last bag, the graph appends it. Some graphs overwrite a listed one.
  const onnx::NodeRecord* producer = model.graph.producerOf(loop.offsets);
  const bool isAppended = producer != nullptr && producer->type == "Concat" && producer->inputs.size() == 2;
  const bool isOverwritten = producer != nullptr && producer->type == "ScatterElements" && !producer->inputs.empty();
  std::string offsets = isAppended || isOverwritten ? producer->inputs[0] : loop.offsets;
  producer = model.graph.producerOf(offsets);
  if (producer != nullptr && producer->type == "Cast" && !producer->inputs.empty()) offsets = producer->inputs[0];

  const std::vector<onnx::ValueRecord> bounds = inputsBehind(model, {offsets});
  const std::vector<onnx::ValueRecord> values =
      inputsBehind(model, {loop.rows, loop.indices, loop.weights, loop.padding ? loop.padding->ids : ""});
  if (bounds.size() != 1 || bounds[0].name != offsets || !isList(bounds[0]) || values.empty()) return std::nullopt;
  RaggedGroup group{.offsets = offsets, .hasLastOffset = !isAppended};
  for (const onnx::ValueRecord& input : values) {
    if (!isList(input) || input.name == offsets) return std::nullopt;
    group.values.insert(input.name);
  }
  return group;
}

}  // namespace

RaggedGroups raggedInputs(const onnx::Model& model, const onnx::Names& outputs) {
  RaggedGroups groups;
  const std::vector<bool> needed = model.graph.nodesNeededFor(outputs);
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    const auto loop = within(model.path, [&] { return onnx::findBagLoop(model.graph, model.graph.nodes[i]); });
    const std::optional<RaggedGroup> group = loop ? groupOf(model, *loop) : std::nullopt;
    if (!group) continue;
    for (const RaggedGroup& other : groups) {
      // Values that two arrays of offsets divide differently cannot be cut into examples.
      const auto isTaken = [&](const std::string& name) { return other.contains(name); };
      if (other.offsets != group->offsets && std::ranges::any_of(group->values, isTaken)) return {};
    }
    const auto same = std::ranges::find(groups, group->offsets, &RaggedGroup::offsets);
    if (same == groups.end()) {
      groups.push_back(*group);
    } else {
      same->values.insert(group->values.begin(), group->values.end());
    }
  }
  return groups;
}

}  // namespace onnxfit
