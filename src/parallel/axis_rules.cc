#include "parallel/axis_rules.h"

#include <algorithm>

#include "ir/attention.h"
#include "ir/plugin.h"

namespace onnxfit {
namespace {

using Rules = std::vector<AxisRule>;

constexpr int64_t kWhole = AxisRule::kWhole;
constexpr int64_t kSummed = AxisRule::kSummed;

/// One rule for each of `axes`, which splits every operand and result along that axis.
Rules sharedAxes(const Node& node, const Ints& axes) {
  Rules rules;
  for (int64_t axis : axes) rules.push_back({Ints(node.operands.size(), axis), Ints(node.types.size(), axis)});
  return rules;
}

Ints axesExcept(const Node& node, const Ints& excepted) {
  Ints axes = range(0, node.types[0].rank());
  std::erase_if(axes, [&](int64_t axis) { return contains(excepted, axis); });
  return axes;
}

Rules transposeRules(const Node& node) {
  Rules rules;
  for (int64_t axis : axesExcept(node, {})) rules.push_back({{node.attributes.ints("order")[axis]}, {axis}});
  return rules;
}

Rules broadcastRules(const Node& node) {
  Rules rules;
  for (int64_t axis : axesExcept(node, {}))
    rules.push_back({{node.operands[0].dim(axis) == 1 ? kWhole : axis}, {axis}});
  return rules;
}

/// The rules of Slice and Pad, which can be split along the axes that they leave untouched.
Rules untouchedAxes(const Node& node) {
  Ints axes = axesExcept(node, {});
  std::erase_if(axes, [&](int64_t axis) {
    return node.operands[0].dim(axis) != node.types[0].shape[axis] || node.attributes.ints("step")[axis] != 1;
  });
  return sharedAxes(node, axes);
}

/// The rules of Gather and the scatters. A gather's result corresponds to a scatter's updates.
Rules lookupRules(const Node& node) {
  const int64_t lookedUp = node.attributes.integer("axis");
  const int64_t indexRank = node.operands[1].rank();
  Rules rules;
  const auto add = [&](int64_t table, int64_t indices, int64_t rows) {
    if (node.op == Op::Gather) return rules.push_back({{table, indices}, {rows}});
    if (table != kWhole) return rules.push_back({{table, indices, rows}, {table}});
    if (node.op == Op::ScatterAdd) rules.push_back({{kSummed, indices, rows}, {kSummed}});
  };
  for (int64_t axis = 0; axis < node.operands[0].rank(); ++axis) {
    if (axis != lookedUp) add(axis, kWhole, axis < lookedUp ? axis : axis + indexRank - 1);
  }
  for (int64_t axis = 0; axis < indexRank; ++axis) add(kWhole, axis, lookedUp + axis);
  return rules;
}

Rules reductionRules(const Node& node) {
  const Ints& reduced = node.attributes.ints("axes");
  Rules rules = sharedAxes(node, axesExcept(node, reduced));
  for (int64_t axis : node.op == Op::ReduceSum ? reduced : Ints()) rules.push_back({{axis}, {kSummed}});
  return rules;
}

Rules matMulRules(const Node& node) {
  const int64_t rows = node.types[0].rank() - 2;
  const int64_t columns = rows + 1;
  Rules rules = sharedAxes(node, range(0, rows));
  rules.push_back({{rows, kWhole}, {rows}});
  rules.push_back({{kWhole, columns}, {columns}});
  rules.push_back({{columns, rows}, {kSummed}});
  return rules;
}

/// By heads. Its rows are split as its {local} attribute says.
Rules packedAttentionRules(const Node& node) {
  Rules rules = sharedAxes(node, {1});
  std::fill_n(rules[0].operands.begin() + static_cast<int64_t>(countAttentionTensors(node.op)), 2, kWhole);
  return rules;
}

/// The inputs after the first are read whole, so each slice has a share of their gradients.
Rules pluginRules(const Node& node) {
  const int64_t others = node.attributes.integer("inputs") - 1;
  Rules rules = sharedAxes(node, independentAxesOf(node));
  for (AxisRule& rule : rules) {
    std::fill_n(rule.operands.begin() + 1, others, kWhole);
    if (node.op == Op::CustomGrad) std::fill_n(rule.results.begin() + 1, others, kSummed);
  }
  return rules;
}

Rules randomRules(const Node& node) {
  Rules rules;
  for (int64_t axis = 0; node.operands.size() > 1 && axis < node.operands[1].rank(); ++axis)
    rules.push_back({{kWhole, axis}, {axis}});
  return rules;
}

}  // namespace

std::vector<AxisRule> axisRules(const Node& node) {
  if (isElementwise(node.op)) return sharedAxes(node, axesExcept(node, {}));
  switch (node.op) {
    case Op::Copy:
    case Op::StraightThrough:
    case Op::CheckIndex: return sharedAxes(node, axesExcept(node, {}));
    case Op::Transpose: return transposeRules(node);
    case Op::Broadcast: return broadcastRules(node);
    case Op::Slice:
    case Op::Pad: return untouchedAxes(node);
    case Op::Concat:
    case Op::ArgMax:
    case Op::ArgSort:
    case Op::CumSum: return sharedAxes(node, axesExcept(node, {node.attributes.integer("axis")}));
    case Op::Gather:
    case Op::ScatterAdd:
    case Op::Scatter: return lookupRules(node);
    case Op::ReduceSum:
    case Op::ReduceMax:
    case Op::ReduceMin:
    case Op::ReduceProd: return reductionRules(node);
    case Op::MatMul: return matMulRules(node);
    case Op::Conv:
    case Op::ConvInputGrad: return {{{0, kWhole}, {0}}};
    case Op::ConvWeightGrad: return {{{0, 0}, {kSummed}}};
    case Op::MaxPool:
    case Op::MaxPoolGrad:
    case Op::SumPool:
    case Op::SumPoolGrad:
    case Op::Attention:
    case Op::AttentionGrad: return sharedAxes(node, {0, 1});
    case Op::PackedAttention:
    case Op::PackedAttentionGrad: return packedAttentionRules(node);
    case Op::Dequantise:
      return sharedAxes(node, range(0, node.types[0].rank() - (node.attributes.integer("bits") < 8 ? 1 : 0)));
    case Op::Ctc: return sharedAxes(node, {0});
    case Op::Custom:
    case Op::CustomGrad: return pluginRules(node);
    case Op::Random: return randomRules(node);
    case Op::GatherAlong:
    case Op::Softmax:
    case Op::SoftmaxGrad:
    case Op::CrossEntropy:
    case Op::CrossEntropyGrad: return sharedAxes(node, range(0, node.types[0].rank() - 1));
    case Op::LayerNorm: return {{{0, kWhole, kWhole}, {0, 0, 0}}};
    case Op::LayerNormGrad: return {{{0, kWhole, 0, 0, 0}, {0, kSummed, kSummed}}};
    default: return {};
  }
}

std::vector<Ints> linearOperands(const Node& node) {
  const bool areFloats = isFloat(node.types[0].dtype) && isFloat(node.operands[0].dtype());
  switch (node.op) {
    case Op::Neg:
    case Op::Add:
    case Op::Sub:
    case Op::Copy:
    case Op::Reshape:
    case Op::Transpose:
    case Op::Slice:
    case Op::Pad:
    case Op::Concat:
    case Op::ReduceSum: return {range(0, std::ssize(node.operands))};
    case Op::Mul:
    case Op::MatMul: return {{0}, {1}};
    case Op::Div:
    case Op::Cast: return areFloats ? std::vector<Ints>{{0}} : std::vector<Ints>();
    case Op::ScatterAdd: return {{0, 2}};
    // A Broadcast is linear too, but its operand costs less to all-reduce than its result.
    default: return {};
  }
}

}  // namespace onnxfit
