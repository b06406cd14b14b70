#include "plan/passes.h"

#include <algorithm>
#include <map>

#include "ir/barrier.h"
#include "ir/rewrite.h"
#include "parallel/axis_rules.h"
#include "parallel/split.h"

namespace onnxfit {
namespace {

/// The nodes that touch the logits or their gradient, by id, each with the rule that splits it by rows.
using Region = std::map<int, AxisRule>;

/// Empty if any node that touches the logits cannot be split by rows.
Region findRegion(const Graph& graph, Value logits) {
  const std::vector<std::vector<const Node*>> users = findUsers(graph);
  Region region;
  std::vector<std::pair<Value, int64_t>> pending = {{logits, 0}};
  const auto join = [&](const Node& node, bool asOperand, size_t position, int64_t axis) {
    const auto fits = [&](const AxisRule& rule) {
      return (asOperand ? rule.operands : rule.results)[position] == axis;
    };
    if (region.contains(node.id)) return fits(region[node.id]);
    const std::vector<AxisRule> rules = axisRules(node);
    const auto rule = std::ranges::find_if(rules, fits);
    if (rule == rules.end() || contains(rule->operands, AxisRule::kSummed)) return false;
    region[node.id] = *rule;
    for (const auto& [values, axes] : {std::pair(node.operands, rule->operands), {node.results(), rule->results}}) {
      for (size_t i = 0; i < values.size(); ++i) {
        if (axes[i] >= 0 && values[i].size() == logits.size()) pending.emplace_back(values[i], axes[i]);
      }
    }
    return true;
  };
  while (!pending.empty()) {
    const auto [value, axis] = pending.back();
    pending.pop_back();
    if (!join(value.node(), /*asOperand=*/false, value.index(), axis)) return {};
    for (const Node* user : users[value.id()]) {
      if (user == nullptr) return {};
      const auto position = std::ranges::find(user->operands, value) - user->operands.begin();
      if (!join(*user, /*asOperand=*/true, position, axis)) return {};
    }
  }
  return region;
}

/// For each node's id, whether it must come before the chunks. None if such a node needs the chunks' results.
std::optional<std::vector<bool>> findEarlier(const Graph& graph, const Region& region) {
  std::vector<bool> isEarlier(graph.nodes().size());
  bool collectivesAreEarlier = false;  // Collectives must stay in the order of their turns.
  for (auto place = graph.nodes().rbegin(); place != graph.nodes().rend(); ++place) {
    const Node& node = **place;
    const auto own = region.find(node.id);
    if (isCollective(node.op)) isEarlier[node.id] = collectivesAreEarlier = collectivesAreEarlier || isEarlier[node.id];
    if (node.id < region.begin()->first) isEarlier[node.id] = true;
    for (size_t i = 0; i < node.operands.size() && (isEarlier[node.id] || own != region.end()); ++i) {
      const Value operand = node.operands[i];
      const auto source = region.find(operand.node().id);
      if (source == region.end()) {
        isEarlier[operand.node().id] = true;
      } else if (own == region.end() || source->second.results[operand.index()] != own->second.operands[i]) {
        return std::nullopt;
      }
    }
  }
  return isEarlier;
}

void addChunks(const Graph& graph, const Region& region, const Split& rows, GraphCopier& copier, Graph& target) {
  std::map<int, Values> chunksOf;  // By value id. A sum has its total so far.
  for (int64_t chunk = 0; chunk + 1 < std::ssize(rows.bounds); ++chunk) {
    for (const auto& [id, rule] : region) {
      const Node& node = *graph.nodes()[id];
      target.setOrigin(node.origin);
      Values operands;
      for (Value operand : node.operands) {
        const int64_t axis = rule.operands[operands.size()];
        operands.push_back(region.contains(operand.node().id) ? chunksOf[operand.id()].back()
                           : axis == AxisRule::kWhole         ? copier[operand]
                                                              : rows.along(axis).takePart(copier[operand], chunk));
      }
      Types types = node.types;
      for (size_t i = 0; i < types.size(); ++i) {
        if (rule.results[i] >= 0) types[i].shape = rows.along(rule.results[i]).partShape(types[i].shape, chunk);
      }
      for (Value result : target.add(node.op, operands, node.attributes, types).results()) {
        Values& chunks = chunksOf[node.firstValueId + result.index()];
        // Without the barrier, all the additions would fuse, and wait for all their terms.
        const bool adds = rule.results[result.index()] == AxisRule::kSummed && chunk > 0;
        chunks.push_back(adds ? behindBarrier(chunks.back()) + result : result);
      }
    }
  }
  for (const auto& [id, rule] : region) {
    for (Value result : graph.nodes()[id]->results()) {
      const int64_t axis = rule.results[result.index()];
      copier.bind(result,
                  axis == AxisRule::kSummed ? chunksOf[result.id()].back() : concat(chunksOf[result.id()], axis));
    }
  }
}

std::optional<Graph> chunk(const Graph& graph, Value logits, int64_t mostRows) {
  const Region region = findRegion(graph, logits);
  const std::optional<std::vector<bool>> isEarlier = region.empty() ? std::nullopt : findEarlier(graph, region);
  if (!isEarlier) return std::nullopt;
  Graph result;
  GraphCopier copier(graph, result);
  for (const Node* node : graph.nodes()) {
    if ((*isEarlier)[node->id]) copier.copy(*node);
  }
  addChunks(graph, region, Split::balanced(logits.dim(0), ceilDiv(logits.dim(0), mostRows)), copier, result);
  for (const Node* node : graph.nodes()) {
    if (!copier[node->result()]) copier.copy(*node);
  }
  copier.copyRoots();
  return withoutDeadNodes(std::move(result));
}

}  // namespace

Graph chunkLogits(Graph graph, const ChunkLimits& limits) {
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::CrossEntropy) continue;
    const Value logits = node->operands[0];
    if (logits.dim(0) <= limits.rows || logits.type().bytes() < limits.smallestLogitsBytes) continue;
    if (std::optional<Graph> chunked = chunk(graph, logits, limits.rows))
      return chunkLogits(*std::move(chunked), limits);
  }
  return graph;
}

}  // namespace onnxfit
