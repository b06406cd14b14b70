// What the partitioner knows of each primitive.
#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// One way to compute a node in parts: the axis along which each operand and each result is split.
struct AxisRule {
  /// In place of an axis: every device needs all of this operand.
  static constexpr int64_t kWhole = -1;
  /// In place of an axis: each device holds a partial sum of the tensor.
  static constexpr int64_t kSummed = -2;

  Ints operands;
  Ints results;
};

/// None for Reshape, which `Split::reshaped` follows, and for a primitive that must see whole operands.
std::vector<AxisRule> axisRules(const Node& node);

/// The sets of operands in which a node is linear. Given a partial sum of each operand in one set, and the others
/// whole, it gives a partial sum of its result.
std::vector<Ints> linearOperands(const Node& node);

}  // namespace onnxfit
