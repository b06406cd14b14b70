#include "parallel/placement.h"

#include "parallel/axis_rules.h"

namespace onnxfit {
namespace {

std::optional<Placements> placementsFor(const Values& values, const Ints& axes, const Split& split) {
  Placements placements;
  for (size_t i = 0; i < values.size(); ++i) {
    if (axes[i] < 0) {
      const Grouping all = Grouping::all(split.devices());
      placements.push_back(axes[i] == AxisRule::kSummed ? Placement::summed(all) : Placement::whole());
      continue;
    }
    // Grouped keys have fewer heads than their queries, but the same units.
    const std::optional<Split> fitted = split.along(axes[i]).stretchedTo(values[i].dim(axes[i]));
    if (!fitted) return std::nullopt;
    placements.push_back(Placement::split(*fitted));
  }
  return placements;
}

}  // namespace

TensorType Placement::localType(const TensorType& type, int64_t device) const {
  if (kind == Kind::Split) return {type.dtype, parts.partShape(type.shape, device)};
  if (kind == Kind::Shard) return {type.dtype, {chunkOf(type.size(), group.size, group.memberOf(device)).count}};
  return type;
}

Strategy Strategy::alike(const Node& node, const Placement& placement) {
  return {Placements(node.operands.size(), placement), Placements(node.types.size(), placement)};
}

Types Strategy::localTypes(const Node& node, int64_t device) const {
  Types types;
  for (size_t i = 0; i < node.types.size(); ++i) types.push_back(results[i].localType(node.types[i], device));
  return types;
}

std::optional<Strategy> splitStrategy(const Node& node, Side side, size_t position, const Split& split) {
  const bool ofOperand = side == Side::Operand;
  if (node.op == Op::Reshape) {
    const Shape& before = node.operands[0].shape();
    const Shape& after = node.types[0].shape;
    const std::optional<Split> other = ofOperand ? split.reshaped(before, after) : split.reshaped(after, before);
    if (!other) return std::nullopt;
    return Strategy{{Placement::split(ofOperand ? split : *other)}, {Placement::split(ofOperand ? *other : split)}};
  }
  for (const AxisRule& rule : axisRules(node)) {
    if ((ofOperand ? rule.operands : rule.results)[position] != split.axis) continue;
    const std::optional<Placements> operands = placementsFor(node.operands, rule.operands, split);
    const std::optional<Placements> results = placementsFor(node.results(), rule.results, split);
    if (operands && results) return Strategy{*operands, *results};
  }
  return std::nullopt;
}

}  // namespace onnxfit
