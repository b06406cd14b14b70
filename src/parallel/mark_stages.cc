#include "parallel/mark_stages.h"

#include <algorithm>

#include "ir/place.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

/// Marks the value as moving to another stage. Its views are rebuilt there, so that one tensor travels only once.
Value moved(Value value, int64_t from, int64_t to) {
  if (from == kAnyStage || from == to) return value;
  if (!isView(value.op()) || value.op() == Op::Slice) return staged(value, from, to);
  return value.graph().addLike(value.node(), {moved(value.operand(0), from, to)}).result();
}

/// `choose` gives a node's stage from its operands' stages, of which at least one is not kAnyStage.
Graph mark(const Graph& graph, const HomeOf& homeOf, const std::function<int64_t(const Node&, const Ints&)>& choose) {
  Graph marked;
  GraphCopier copier(graph, marked);
  Ints stageOf(graph.nodes().size(), kAnyStage);
  for (const Node* node : graph.nodes()) {
    Ints given;
    for (Value operand : node->operands) given.push_back(stageOf[operand.node().id]);
    int64_t& stage = stageOf[node->id];
    if (node->op == Op::State) {
      stage = homeOf(node->attributes.text("name"));
    } else if (isStaged(*node)) {
      stage = given[0] = node->attributes.integer("to");
    } else if (std::ranges::count(given, kAnyStage) < std::ssize(given)) {
      stage = choose(*node, given);
    }
    marked.setOrigin(node->origin);
    Values operands = copier[node->operands];
    for (size_t i = 0; i < operands.size(); ++i) operands[i] = moved(operands[i], given[i], stage);
    copier.bind(*node, marked.addLike(*node, operands).results());
  }
  copier.copyRoots();
  for (size_t i = 0; i < graph.updates.size(); ++i) {
    auto& [name, value] = marked.updates[i];
    value = moved(value, stageOf[graph.updates[i].value.node().id], homeOf(name));
  }
  return withoutDeadNodes(std::move(marked));
}

}  // namespace

Graph markStages(const Graph& forward, const StagePlan& plan) {
  return mark(forward, std::bind_front(&StagePlan::homeOf, &plan), [&](const Node& node, const Ints& given) {
    if (node.op == Op::StraightThrough && given[0] != kAnyStage) return given[0];
    return !isView(node.op) && plan.pinned.contains(node.origin) ? plan.pinned.at(node.origin)
                                                                 : std::ranges::max(given);
  });
}

Graph markOptimizerStages(const Graph& step, const HomeOf& homeOf) {
  return mark(step, homeOf, [](const Node& node, const Ints& given) {
    const auto reluctanceToMove = [&](int64_t position) {
      const Value operand = node.operands[position];
      return std::tuple(given[position] != kAnyStage, operand.rank() > 0 && storageOf(operand).rank() > 0,
                        -given[position]);
    };
    return given[std::ranges::max(range(0, std::ssize(given)), {}, reluctanceToMove)];
  });
}

}  // namespace onnxfit
