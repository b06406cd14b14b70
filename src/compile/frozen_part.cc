#include "compile/frozen_part.h"

#include <algorithm>

#include "base/error.h"
#include "compile/kernel_cost.h"
#include "compile/step_plan.h"
#include "ir/builder.h"
#include "ir/rewrite.h"
#include "model/reach.h"
#include "parallel/dependence.h"

namespace onnxfit {
namespace {

/// By node id: whether it may differ from one epoch to the next.
std::vector<bool> findChanging(const StepPlan& plan, const Graph& graph) {
  std::set<std::string> updated;
  for (const NamedValue& update : graph.updates) updated.insert(update.name);
  for (const TrainedWeight& weight : plan.weights) updated.insert(weight.name);
  std::vector<bool> changes(graph.nodes().size());
  for (const Node* node : graph.nodes()) {
    changes[node->id] = node->op == Op::State
                            ? updated.contains(node->attributes.text("name"))
                            : node->op == Op::Random || node->op == Op::BatchNorm || isCollective(node->op) ||
                                  std::ranges::any_of(node->operands, [&](Value x) { return changes[x.node().id]; });
  }
  return changes;
}

bool hasExamplesInTurn(Reach& reach, Value x, int64_t examples) {
  const Tensor latest = reach.of(x);
  return x.rank() > 0 && latest.size() == x.dim(0) && latest.shape()[0] == x.dim(0) && x.dim(0) % examples == 0 &&
         std::ranges::all_of(range(0, x.dim(0)),
                             [&](int64_t i) { return latest.integer(i) == i * examples / x.dim(0); });
}

}  // namespace

FrozenPart findFrozenPart(const StepPlan& plan, const Imported& loss, int64_t examples) {
  constexpr double kLeastShare = 0.25;
  // To read a byte back from a disk takes about as long as a hundred operations.
  constexpr double kLeastOperationsPerByte = 200;
  const Graph& graph = loss.graph;
  const std::vector<bool> changes = findChanging(plan, graph);
  const Dependence dependence(graph);
  std::map<int, std::string> names;  // By value id.
  for (const auto& [name, value] : loss.named) {
    if (!changes[value.node().id] && dependence.isActivation(value) && isFloat(value.dtype()))
      names.try_emplace(value.id(), name);
  }

  // Going back from the loss, the first such tensors are the border.
  std::vector<bool> isLeft(graph.nodes().size());
  std::map<std::string, Value> border;
  const auto visit = [&](Value x) {
    names.contains(x.id()) ? static_cast<void>(border[names.at(x.id())] = x)
                           : static_cast<void>(isLeft[x.node().id] = true);
  };
  std::ranges::for_each(graph.roots(), visit);
  const std::vector<bool> isLive = findAncestors(graph, graph.roots());
  double all = 0;
  double spared = 0;
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    if (isLeft[(*node)->id]) std::ranges::for_each((*node)->operands, visit);
    const double operations = isLive[(*node)->id] ? operationsOf(**node) : 0;
    all += operations;
    spared += isLeft[(*node)->id] ? 0 : operations;
  }
  double bytes = 0;
  for (const auto& [name, value] : border) bytes += static_cast<double>(value.type().bytes());
  if (border.empty() || spared < kLeastShare * all || spared < kLeastOperationsPerByte * bytes) return {};

  const Module& module = *plan.module;
  if (module.carry != Carry::None || module.objective->facts().isIndependent != Answer::Yes ||
      !loss.knownInputs.empty())
    return {.obstacle = "an example's result may depend on its batch"};
  std::map<std::string, int64_t> sources;
  for (const Node* node : graph.nodes()) {
    if (node->op == Op::Input && node->types[0].rank() > 0 && node->types[0].shape[0] == examples)
      sources[node->attributes.text("name")] = 0;
  }
  Reach reach(graph, sources, Reach::Question::Latest);
  FrozenPart part{.row = {border.begin()->second.dtype(), {0}}, .share = spared / all};
  part.takesAllInputs = std::ranges::none_of(graph.nodes(), [&](const Node* node) {
    return node->op == Op::Input && isLeft[node->id] &&
           module.objective->inputs().roles.contains(node->attributes.text("name"));
  });
  for (const auto& [name, value] : border) {
    if (value.dtype() != part.row.dtype || (examples > 1 && !hasExamplesInTurn(reach, value, examples)))
      return {.obstacle = fmt::format("\"{}\" does not have the examples on its first axis", name)};
    part.tensors.push_back(name);
    part.row.shape[0] += value.size() / examples;
  }
  return part;
}

Graph withFrozenInput(const Imported& imported, const FrozenPart& part, const Batch& batch) {
  Graph result;
  const Value rows = batch.inputOf(result, kFrozenInput);
  std::map<int, Value> kept;  // By value id.
  int64_t first = 0;
  for (const std::string& name : part.tensors) {
    const Value value = imported.named.at(name);
    const int64_t width = value.size() / batch.examples;
    kept[value.id()] = reshape(sliceAxis(rows, 1, first, width), value.shape());
    first += width;
  }
  GraphCopier copier(imported.graph, result);
  for (const Node* node : imported.graph.nodes()) {
    copier.copy(*node);
    for (const Value value : node->results()) {
      if (kept.contains(value.id())) copier.bind(value, kept.at(value.id()));
    }
  }
  copier.copyRoots();
  return result;
}

}  // namespace onnxfit
