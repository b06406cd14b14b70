#include "parallel/loop_parts.h"

#include <algorithm>

#include "ir/loop.h"
#include "ir/rewrite.h"
#include "parallel/partition.h"

namespace onnxfit {
namespace {

/// The first axis from `first` on that is longer than 1, or else the rank.
int64_t leadingAxis(Value x, int64_t first) {
  while (first < x.rank() && x.dim(first) == 1) ++first;
  return first;
}

/// Each part reads all the weights in every turn. So large ones are better left to threads that share each product.
int64_t countLoopParts(const Node& node, int64_t rows, int64_t mostParts) {
  constexpr int64_t kCachedBytes = 2 << 20;
  constexpr int64_t kRowsThatHideMemory = 32;
  constexpr int64_t kLeastElements = 1 << 14;
  const Scan scan(node);
  int64_t bytes = 0;
  for (size_t i = 0; i < node.operands.size(); ++i) bytes += scan.isInvariant(i) ? node.operands[i].type().bytes() : 0;
  if (scan.turns * node.operands[0].size() < kLeastElements) return 1;
  return bytes <= kCachedBytes || rows >= kRowsThatHideMemory * mostParts ? std::min(rows, mostParts) : 1;
}

/// Empty unless each part has one stretch of every turn's results.
std::vector<Graph> splitLoopRows(const Node& node, int64_t mostParts, Attributes& attributes) {
  const Scan scan(node);
  if (scan.carried == 0 || leadingAxis(node.operands[0], 0) == node.operands[0].rank()) return {};
  const int64_t rows = node.operands[0].dim(leadingAxis(node.operands[0], 0));
  const int64_t parts = countLoopParts(node, rows, mostParts);
  if (parts < 2) return {};
  // A wrong guess at an axis of rows only leaves the loop whole.
  const Split split = Split::balanced(rows, parts);
  Placements guesses(node.operands.size());
  for (size_t i = 0; i < scan.carried + scan.scanned; ++i) {
    const Value x = node.operands[i];
    const int64_t axis = leadingAxis(x, scan.isScanned(i) ? 1 : 0);
    if (axis < x.rank() && x.dim(axis) == rows) guesses[i] = Placement::split(split.along(axis));
  }
  std::vector<Graph> bodies;
  for (int64_t part = 0; part < parts; ++part) {
    std::optional<LoopShare> share = shareOfLoop(node, guesses, part, parts);
    if (!share) return {};
    Ints isSplit;
    for (size_t slot = 0; slot < node.operands.size() + node.types.size(); ++slot) {
      const bool isResult = slot >= node.operands.size();
      const size_t i = isResult ? slot - node.operands.size() : slot;
      const Placement& placement = (isResult ? share->strategy.results : share->strategy.operands)[i];
      const int64_t axis = isResult ? leadingAxis(node.result(i), i < scan.carried ? 0 : 1)
                                    : leadingAxis(node.operands[i], scan.isScanned(i) ? 1 : 0);
      const bool isStretch =
          placement.isSplit() && placement.parts.axis == axis && placement.parts.inners().size() == 1;
      if (!isStretch && (isResult || placement != Placement::whole())) return {};
      isSplit.push_back(isStretch ? 1 : 0);
    }
    attributes.set("bounds", split.bounds);
    attributes.set("split", isSplit);
    bodies.push_back(std::move(share->body));
  }
  return bodies;
}

}  // namespace

Graph lowerLoops(Graph graph, int64_t mostParts, const std::function<Graph(Graph)>& lower) {
  if (std::ranges::count(graph.nodes(), Op::Scan, &Node::op) == 0) return graph;
  return rewrite(graph, [&](const Node& node) {
    if (node.op != Op::Scan) return Values();
    Attributes attributes = node.attributes;
    std::vector<Graph> bodies = splitLoopRows(node, mostParts, attributes);
    if (bodies.empty()) bodies.push_back(copyOf(Scan(node).body));
    for (size_t i = 0; i < bodies.size(); ++i)
      attributes.set(LoopParts::nameOfPart(i), std::make_shared<const Graph>(lower(std::move(bodies[i]))));
    return node.graph->add(Op::Scan, node.operands, attributes).results();
  });
}

}  // namespace onnxfit
