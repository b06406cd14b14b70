#include "engine/profile.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/printable.h"
#include "compile/kernel_cost.h"

namespace onnxfit {
namespace {

struct Cost {
  double calls = 0;
  double seconds = 0;
  double operations = 0;
  double bytes = 0;
  double secondsAtLimit = 0;  ///< If only arithmetic or only memory held each kernel up, whichever is slower.

  void add(const Cost& other) {
    calls += other.calls;
    seconds += other.seconds;
    operations += other.operations;
    bytes += other.bytes;
    secondsAtLimit += other.secondsAtLimit;
  }
};

using Costs = std::map<std::string, Cost>;

Cost costOf(const Node& node, double calls, double seconds, const cpu::Limits& limits) {
  const double operations = calls * operationsOf(node);
  const double bytes = calls * bytesMovedBy(node);
  return {calls, seconds, operations, bytes,
          std::max(operations / limits.operationsPerSecond, bytes / limits.bytesPerSecond)};
}

std::string row(const std::string& name, const Cost& cost, double stepSeconds) {
  const auto rate = [&](double amount, double unit, std::string_view suffix = "") {
    return amount > 0 ? fmt::format("{:.1f}{}", amount / cost.seconds / unit, suffix) : "";
  };
  return fmt::format("{:9.2f} {:5.1f}% {:7.4g} {:>8} {:>7} {:>8}  {}\n", cost.seconds * 1e3,
                     100 * cost.seconds / stepSeconds, cost.calls, rate(cost.operations, 1e9), rate(cost.bytes, 1e9),
                     rate(cost.secondsAtLimit, 0.01, "%"), name);
}

std::string table(std::string_view subject, const Costs& costs, size_t mostRows, double stepSeconds) {
  std::vector<std::pair<std::string, Cost>> rows(costs.begin(), costs.end());
  std::ranges::stable_sort(rows, std::greater(), [](const auto& entry) { return entry.second.seconds; });
  rows.resize(std::min(rows.size(), mostRows));
  std::string text = fmt::format("\n{:>9} {:>6} {:>7} {:>8} {:>7} {:>8}  {}\n", "ms/step", "share", "calls", "GFLOP/s",
                                 "GB/s", "of limit", subject);
  for (const auto& [name, cost] : rows) text += row(name, cost, stepSeconds);
  return text;
}

}  // namespace

std::string profileTables(const std::vector<Executable*>& executables, int64_t steps, const Backend& backend,
                          const cpu::Limits& ofHost) {
  // A GPU's limits are not measured, so their column stays empty.
  const cpu::Limits limits = backend.isAsynchronous() ? cpu::Limits{INFINITY, INFINITY} : ofHost;
  constexpr size_t kMostNodes = 20;
  constexpr size_t kMostKernels = 40;
  const auto perStep = [&](auto amount) { return static_cast<double>(amount) / static_cast<double>(steps); };
  Costs byNode;
  Costs byKernel;
  Cost total;
  Cost copies;
  Cost oracle;
  for (const Executable* executable : executables) {
    if (executable->timedRuns() == 0) continue;
    for (const auto& [node, seconds] : executable->timings()) {
      const bool hasKernel = isCollective(node->op) || backend.hasKernel(*node);
      const std::string kernel = isCollective(node->op) ? kernelName(*node) + ": starts and waits"
                                                        : kernelName(*node) + " " + kernelShapes(*node);
      const Cost cost = costOf(*node, perStep(executable->timedRuns()), perStep(seconds), limits);
      byNode[node->origin.empty() ? "(none)" : printable(node->origin)].add(cost);
      byKernel[(hasKernel ? "" : "(oracle) ") + kernel].add(cost);
      total.add(cost);
      if (onlyCopies(node->op)) copies.add(cost);
      if (!hasKernel) oracle.add(cost);
    }
  }
  const std::string heading =
      backend.isAsynchronous()
          ? formatMessage("Each kernel was launched and awaited on its own, so a step without --profile is faster.\n")
          : fmt::format("The limits are {:.1f} GFLOP/s and {:.1f} GB/s. A step runs at {:.1f}% of them.\n",
                        limits.operationsPerSecond / 1e9, limits.bytesPerSecond / 1e9,
                        100 * total.secondsAtLimit / total.seconds);
  return heading + table("ONNX node", byNode, kMostNodes, total.seconds) +
         table("kernel", byKernel, kMostKernels, total.seconds) + row("in copies", copies, total.seconds) +
         row("on the scalar oracle", oracle, total.seconds) +
         row("all", {total.calls, total.seconds, total.operations}, total.seconds);
}

}  // namespace onnxfit
