#include "rows/prefixes.h"

#include <array>
#include <unordered_map>

#include "base/error.h"
#include "base/file.h"
#include "ir/attention.h"
#include "parallel/dependence.h"

namespace onnxfit {
namespace {

/// Adds what an operand of a packed node is made from. False if that is not allowed.
bool addSources(const RowDemand& demand, const Dependence& dependence, Value x, RowAxes axes, PrefixSources& sources) {
  for (; axes != RowAxes() && (isView(x.op()) || x.op() == Op::CheckIndex); x = x.operand(0)) {
    const auto operands = followRows(x.node(), axes);
    if (!operands) break;
    axes = (*operands)[0];
  }
  if (axes == RowAxes()) return true;
  if (axes.sequence.isAbsent() && sources.grid[0] > 1) return sources.usesPosition = true;
  if (axes.grid() != sources.grid) return false;
  const NodeRows& own = demand.nodes[x.node().id];
  if (own.storage == Storage::Packed && x.op() != Op::Random)
    return own.result[0].axes == axes && demand.sets[own.result[0].set].hasKeys;
  if (!dependence.isKnownAhead(x)) return false;
  if (const Value rows = asRows(x, axes); std::ranges::count(sources.rows, rows) == 0) sources.rows.push_back(rows);
  return true;
}

}  // namespace

std::optional<PrefixSources> PrefixSources::find(RowDemand& demand) {
  if (demand.trims || std::ranges::none_of(demand.sets, &RowSet::hasKeys)) return std::nullopt;
  PrefixSources sources{demand.causes.at(0).grid};
  const auto fits = [&](const Cause& cause) {
    return cause.grid == sources.grid && (cause.flags || (cause.queries == cause.grid[1] && cause.mask.dim(2) > 1 &&
                                                          !cause.querySets.contains(kAllRows)));
  };
  if (sources.grid[0] == 1 || !std::ranges::all_of(demand.causes, fits)) return std::nullopt;

  const Dependence dependence(demand.graph);
  const auto preventedBy = [](const Node& node, std::string_view what) {
    return PrefixSources{.obstacle = fmt::format("{} {}", node.origin, what)};
  };
  for (size_t id = 0; id < demand.nodes.size(); ++id) {
    const Node& node = *demand.graph.nodes()[id];
    const NodeRows& rows = demand.nodes[id];
    if (rows.storage != Storage::Packed || !demand.sets[rows.result[0].set].hasKeys || isView(node.op)) continue;
    if (node.op == Op::Random) return preventedBy(node, "draws random numbers");
    if (node.op == Op::Attention) {
      const auto [bias, shown, kept] = AttentionTerms::of(node, node.operands);
      if (kept) return preventedBy(node, "draws random numbers");
      if (!dependence.isKnownAhead(bias) || (shown && !dependence.isKnownAhead(shown)))
        return preventedBy(node, "has weights in its bias");
      if (shown && std::ranges::count(sources.shown, shown) == 0) sources.shown.push_back(shown);
    }
    for (size_t i = 0; i < node.operands.size(); ++i) {
      for (const Demand& need : rows.operands[i]) {
        if (!addSources(demand, dependence, node.operands[i], need.axes, sources))
          return preventedBy(node, "reads more than a sequence so far");
      }
    }
  }
  return sources;
}

Ints numberPrefixes(const PrefixSources& sources, std::span<const Tensor> rows, const std::vector<bool>& counts,
                    const std::vector<bool>& isKey, const Ints& groups) {
  const int64_t length = sources.grid[1];
  Ints numbers(counts.size(), -1);
  std::unordered_map<std::string, int64_t> known;
  for (size_t group = 0; group + 1 < groups.size(); ++group) {
    for (int64_t sequence = groups[group]; sequence < groups[group + 1]; ++sequence) {
      int64_t lastKey = -1 - static_cast<int64_t>(group);
      for (int64_t position = 0, row = sequence * length; position < length; ++position, ++row) {
        if (!counts[row]) continue;
        const std::array<int64_t, 3> context = {lastKey, sources.usesPosition ? position : 0, isKey[row] ? 1 : 0};
        std::string key(asText(std::as_bytes(std::span(context))));
        for (const Tensor& source : rows) {
          const size_t width = source.bytes().size() / counts.size();
          key += asText(source.bytes().subspan(row * width, width));
        }
        numbers[row] = known.try_emplace(std::move(key), std::ssize(known)).first->second;
        if (isKey[row]) lastKey = numbers[row];
      }
    }
  }
  return numbers;
}

}  // namespace onnxfit
