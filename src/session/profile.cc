#include "session/profile.h"

#include <algorithm>

#include "base/error.h"
#include "ir/window.h"

namespace onnxfit {
namespace {

/// The multiplications and additions of matrix products and convolutions, without any that are recomputed.
double operationsOf(const Node& node) {
  const auto product = [](int64_t outputs, int64_t depth) {
    return 2 * static_cast<double>(outputs) * static_cast<double>(depth);
  };
  if (node.op == Op::MatMul) return product(node.types[0].size(), node.operands[0].dim(-1));
  if (node.op == Op::Attention || node.op == Op::AttentionGrad) {
    const int64_t depths = node.operands[0].dim(3) + node.operands[2].dim(3);
    const int64_t scores = elementCount(node.operands[0].shape(), 0, 3) * node.operands[1].dim(2);
    return product(scores, node.op == Op::Attention ? depths : 2 * depths);
  }
  if (node.op >= Op::Conv && node.op <= Op::ConvWeightGrad) {
    const SlidingWindow geometry(node);
    const int64_t channels = geometry.inputShape[1] / node.attributes.integer("groups");
    return product(elementCount(geometry.outputShape), channels * elementCount(geometry.window));
  }
  double total = 0;
  if (node.op == Op::Fused) {
    for (const Node* inner : node.attributes.graph("body").nodes()) total += operationsOf(*inner);
  }
  return total;
}

std::string describe(const Node& node) {
  if (isCollective(node.op)) return fmt::format("{}: starts and waits", nameOf(node.op));
  constexpr size_t kMostListed = 5;
  std::vector<std::string_view> names;
  for (const Node* inner : node.op == Op::Fused ? node.attributes.graph("body").nodes() : std::vector{&node}) {
    if (inner->op != Op::Input && std::ranges::count(names, nameOf(inner->op)) == 0) names.push_back(nameOf(inner->op));
  }
  std::string text;
  for (size_t i = 0; i < names.size() && i < kMostListed; ++i) text += fmt::format("{}{}", i ? "+" : "", names[i]);
  return fmt::format("{} {} -> {}", text, toString(node.operands[0].shape()), toString(node.types[0].shape));
}

struct Row {
  std::string kernel;
  int64_t count = 0;
  double seconds = 0;
  double operations = 0;
};

}  // namespace

std::string profileTable(const std::vector<const Executable*>& executables, int64_t steps, const Backend& backend) {
  constexpr size_t kMostRows = 40;
  std::map<std::string, Row> byKernel;
  Row total{"all"};
  Row copies{"in copies"};
  Row oracle{"on the scalar oracle"};
  for (const Executable* executable : executables) {
    for (const auto& [node, seconds] : executable->timings()) {
      const bool hasKernel = isCollective(node->op) || backend.hasKernel(*node);
      const std::string kernel = (hasKernel ? "" : "(oracle) ") + describe(*node);
      for (Row* row : {&byKernel.try_emplace(kernel, Row{kernel}).first->second, &total, hasKernel ? nullptr : &oracle,
                       onlyCopies(node->op) ? &copies : nullptr}) {
        if (row == nullptr) continue;
        row->count += executable->timedRuns();
        row->seconds += seconds;
        row->operations += operationsOf(*node) * static_cast<double>(executable->timedRuns());
      }
    }
  }
  std::vector<Row> rows;
  for (const auto& [kernel, row] : byKernel) {
    if (row.count > 0) rows.push_back(row);
  }
  std::ranges::sort(rows, std::greater(), &Row::seconds);
  rows.resize(std::min(rows.size(), kMostRows));
  rows.insert(rows.end(), {copies, oracle, total});

  const auto perStep = [&](auto amount) { return static_cast<double>(amount) / static_cast<double>(steps); };
  std::string table = fmt::format("{:>9} {:>6} {:>7} {:>8}  kernel\n", "ms/step", "share", "calls", "GFLOP/s");
  for (const Row& row : rows) {
    const std::string speed = row.operations > 0 ? fmt::format("{:.1f}", row.operations / row.seconds / 1e9) : "";
    table += fmt::format("{:9.2f} {:5.1f}% {:7.4g} {:>8}  {}\n", perStep(row.seconds * 1e3),
                         100 * row.seconds / total.seconds, perStep(row.count), speed, row.kernel);
  }
  return table;
}

}  // namespace onnxfit
