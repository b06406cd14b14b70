#include "api/savings_report.h"

#include <algorithm>

#include "base/error.h"
#include "compile/compiler.h"
#include "engine/frozen_cache.h"

namespace onnxfit {
namespace {

void describeRows(const ForwardGraph& forward, const RowLayout& layout, std::vector<Plan::Saving>& savings) {
  const RowDemand& demand = forward.demand.value();
  double all = 0;
  for (const RowSet& set : demand.sets) all += set.isPacked ? set.operationsPerRow : 0;
  for (const auto& [list, capacity] : layout.capacities) {
    double own = 0;
    for (size_t set = 0; set < demand.sets.size(); ++set)
      own += layout.lists[set] == list ? demand.sets[set].operationsPerRow : 0;
    if (own == 0) continue;
    savings.push_back({"rows", true,
                       fmt::format("{:.0f}% of the products take {} rows of {}", 100 * demand.packedShare * own / all,
                                   layout.groups * capacity, elementCount(demand.sets[list].grid))});
  }
  for (const auto& [grid, window] : layout.windows)
    savings.push_back({"rows", true, fmt::format("attention takes {} positions of {}", window.count, grid[1])});
  if (!demand.obstacle.empty())
    savings.push_back({"rows", false, demand.obstacle + " needs every row of what it reads"});
  if (demand.savesAnything() && !layout.packs()) savings.push_back({"rows", false, "nearly all of them count"});
  if (!forward.census) return;
  if (layout.sharedList) savings.push_back({"prefixes", true, "the examples that start alike share those rows"});
  if (!forward.census->prefixObstacle().empty())
    savings.push_back({"prefixes", false, forward.census->prefixObstacle()});
}

}  // namespace

std::vector<Plan::Saving> describeSavings(const StepPlan& plan, const Loader& loader) {
  const Dataset& data = *loader.data();
  std::vector<Plan::Saving> savings;
  const std::unique_ptr<Backend> backend = makeBackend(plan.options, plan.options.threads);
  Compiler compiler(0, *backend, plan.options.threads);
  const Selection step = Selection::of(data, range(0, plan.stepSize(data)));
  Batch batch = Batcher(plan.batching).microBatch(step, plan.batching.microBatchesOf(step.size())[0]);
  if (plan.skipsRows(onnx::Mode::Training)) {
    const auto [forward, layout] = compiler.prepare(plan, {GraphSpec::Kind::Step}, batch)[0];
    if (forward->demand) describeRows(*forward, layout, savings);
  } else {
    savings.push_back(
        {"rows", false,
         spellOptions(plan.options.keep_padding ? "--keep-padding is given"
                                                : "--sparse-updates moves the rows that padding looks up")});
  }

  const FrozenPart& part = plan.frozenPart;
  if (const std::string obstacle = findCacheObstacle(plan, loader); !obstacle.empty()) {
    savings.push_back({"frozen", false, obstacle});
  } else if (!part.tensors.empty()) {
    savings.push_back(
        {"frozen", true,
         fmt::format("over several epochs, {:.0f}% of the forward pass is computed once: {}, in {:.1f} MB",
                     100 * part.share, quotedList(part.tensors),
                     static_cast<double>(loader.size() * part.row.bytes()) / 1e6)});
  }
  return savings;
}

}  // namespace onnxfit
