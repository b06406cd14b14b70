// Loops as nodes.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace onnxfit {

/// What goes into a loop or comes out of it, or the same for one turn.
struct ScanValues {
  Values carried;
  Values scanned;  ///< With the turns on axis 0, which one turn's lack.
};

/// A Scan node. Its operands are the carried values, the scanned ones, and then those that every turn reads alike. The
/// body has an Input for each that it uses, named by its position. The body's outputs are the next carried values and
/// then the turn's own results. The node's results are the last of the former, and the latter stacked.
struct Scan {
  explicit Scan(const Node& node);

  static size_t positionOf(const Node& input) { return std::stoul(input.attributes.text("name")); }
  bool isScanned(size_t operand) const { return operand >= carried && operand < carried + scanned; }
  bool isInvariant(size_t operand) const { return operand >= carried + scanned; }
  /// The position along axis 0 that a turn reads and writes.
  int64_t timeOf(int64_t turn) const { return isReversed ? turns - 1 - turn : turn; }

  const Graph& body;
  size_t carried;
  size_t scanned;
  int64_t turns;
  bool isReversed;
};

/// What a back end runs for a Scan: the body's kernels, for each of some parts of its rows that do not meet.
struct LoopParts {
  explicit LoopParts(const Node& scan);
  static std::string nameOfPart(size_t part) { return "part" + std::to_string(part); }

  std::vector<const Graph*> bodies;
  Ints bounds = {0, 1};  ///< Part i has this stretch of one turn's elements, as shares of the last number.
  Ints isSplit;          ///< By operand, and then by result. The others are read whole.
};

/// Products, and the functions whose gradients follow from their results, cost more to compute again than to store.
constexpr bool isSavedByLoops(Op op) {
  return op == Op::MatMul || isConvolution(op) || op == Op::Sigmoid || op == Op::Tanh || op == Op::Exp;
}

struct ScanSpec {
  int64_t turns;  ///< At least 1.
  bool isReversed = false;
  /// Whether the node also stacks what its gradient needs: each turn's carried values, and what `isSavedByLoops`.
  bool savesForGradient = true;
};

/// Adds one turn to the graph, or gives up.
using Turn = std::function<std::optional<ScanValues>(const ScanValues&)>;

/// Calls `turn` on placeholders, and makes a Scan of the nodes that depend on them. Lookups and products that depend on
/// no carried value are done for all turns at once, in front of it. Nothing if a turn changes a carried value's type.
std::optional<ScanValues> traceScan(Graph& graph, const ScanValues& inputs, const ScanSpec& spec, const Turn& turn);
bool isPlaceholder(const Node& leaf);

/// Calls `turn` for each turn.
ScanValues unrollScan(const ScanValues& inputs, const ScanSpec& spec,
                      const std::function<ScanValues(const ScanValues&)>& turn);
Values decomposeScan(const Node& node, const Values& operands);

/// The slices of `x` along `axis`, without that axis.
Values slicesAlong(Value x, int64_t axis);

}  // namespace onnxfit
