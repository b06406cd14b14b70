#include "parallel/split_tensors.h"

#include <algorithm>
#include <set>

#include "ir/builder.h"
#include "ir/rewrite.h"
#include "parallel/dependence.h"

namespace onnxfit {
namespace {

/// How far back a whole value's computation is repeated on a part, before the value is simply cut. Bounds the stack.
constexpr int kDeepestPart = 100;

/// The split of a slice that takes whole outer runs.
std::optional<Split> sliced(const Split& split, const Node& slice) {
  const int64_t first = slice.attributes.ints("start")[split.axis];
  const int64_t end = first + slice.types[0].shape[split.axis];
  Ints taken;
  Ints borders = {0};
  for (int64_t inner : split.inners()) {
    if (borders.back() >= first && borders.back() < end) taken.push_back(inner);
    borders.push_back(borders.back() + split.units() * inner);
  }
  const bool fits =
      slice.attributes.ints("step")[split.axis] == 1 && contains(borders, first) && contains(borders, end);
  return fits && !taken.empty() ? std::optional(split.withInners(taken)) : std::nullopt;
}

class TensorSplitter {
 public:
  TensorSplitter(const Graph& graph, const WeightSplits& splits, const Mesh& mesh, int64_t device)
      : graph_(graph),
        splits_(splits),
        group_(mesh.tensorGroups()),
        device_(device),
        dependence_(graph),
        forms_(graph.valueCount()) {
    for (const Node* node : graph.nodes()) {
      if (node->op == Op::MatMul && isSplitWeight(storageOf(node->operands[1]).node()))
        feedsSplitLayer_.insert(storageOf(node->operands[0]).id());
    }
  }

  Graph run() {
    for (const Node* node : graph_.nodes()) {
      local_.setOrigin(node->origin);
      add(*node);
    }
    for (const auto& [name, value] : graph_.outputs) local_.outputs.push_back({name, whole(value)});
    for (const auto& [name, value] : graph_.updates) local_.updates.push_back({name, whole(value)});
    return withoutDeadNodes(std::move(local_));
  }

 private:
  /// A value as this device holds it: whole or split.
  struct Form {
    Placement placement;
    Value local;
  };

  bool isSplitWeight(const Node& node) const {
    return node.op == Op::State && splits_.contains(node.attributes.text("name"));
  }
  const Form& formOf(Value value) const { return forms_[value.id()][0]; }
  Value record(Value value, const Placement& placement, Value local) {
    forms_[value.id()].push_back({placement, local});
    return local;
  }
  Value known(Value value, const Placement& placement) const {
    const auto found = std::ranges::find(forms_[value.id()], placement, &Form::placement);
    return found == forms_[value.id()].end() ? Value() : found->local;
  }

  void add(const Node& node) {
    if (isSplitWeight(node)) {
      const Placement placement = Placement::split(splits_.at(node.attributes.text("name")));
      record(node.result(), placement,
             state(local_, node.attributes.text("name"), placement.localType(node.types[0], device_)));
      return;
    }
    if (const Values results = acrossTheSplit(node); !results.empty()) {
      for (Value result : node.results()) record(result, Placement::whole(), results[result.index()]);
      return;
    }
    const Strategy strategy = choose(node);
    const Node& local = follow(node, strategy);
    for (Value result : node.results()) {
      const Placement& placement = strategy.results[result.index()];
      const Value own = local.result(result.index());
      record(result, placement.isSummed() ? Placement::whole() : placement, placement.isSummed() ? closed(own) : own);
    }
  }

  Strategy choose(const Node& node) const {
    Ints bySize = range(0, std::ssize(node.operands));
    std::ranges::stable_sort(bySize, {}, [&](int64_t position) { return -node.operands[position].size(); });
    for (int64_t position : bySize) {
      const Placement& given = formOf(node.operands[position]).placement;
      if (!given.isSplit()) continue;
      if (auto strategy = strategyFromOperand(node, position, given.parts)) return *strategy;
    }
    return Strategy::alike(node, Placement::whole());
  }

  const Node& follow(const Node& node, const Strategy& strategy) {
    const bool worksOnParts =
        std::ranges::any_of(strategy.operands, &Placement::isSplit) || strategy.results[0].isSplit();
    Values operands;
    for (Value operand : node.operands) {
      const Placement& wanted = strategy.operands[operands.size()];
      operands.push_back(wanted.isSplit() ? part(operand, wanted.parts)
                         : worksOnParts   ? opened(operand)
                                          : whole(operand));
    }
    Attributes attributes = node.attributes;
    if (node.op == Op::Slice && worksOnParts) {
      const Split& split = strategy.operands[0].parts;
      Ints start = attributes.ints("start");
      start[split.axis] = start[split.axis] / split.units() * split.unitsOf(device_);
      attributes.set("start", start);
    }
    local_.setOrigin(node.origin);
    return local_.add(node.op, operands, attributes, strategy.localTypes(node, device_));
  }

  /// All-reduces the devices' partial sums. The gradient passes straight through to each partial sum.
  Value closed(Value partialSum) const { return straightThrough(allReduce(partialSum, group_), partialSum); }

  /// A whole value that feeds split work. Each device finds a partial sum of its gradient, which is all-reduced.
  Value opened(Value value) {
    const Value local = whole(value);
    if (!dependence_.needsWeights(value) || !isFloat(value.dtype())) return local;
    // The all-reduce goes beneath the views, so that all readers share it and a broadcast does not enlarge it.
    if (isView(value.op()) && value.op() != Op::Slice && !formOf(value).placement.isSplit()) {
      return local_.addLike(value.node(), {opened(value.operand(0))}).result();
    }
    // So do some rows of a value, such as the queries that count, if its keys need the all-reduce of all rows anyway.
    if (value.op() == Op::Gather && feedsSplitLayer_.contains(storageOf(value.operand(0)).id()))
      return local_.addLike(value.node(), {opened(value.operand(0)), whole(value.operand(1))}).result();
    return straightThrough(local, allReduce(local, group_));
  }

  Value whole(Value value) {
    if (const Value found = known(value, Placement::whole())) return found;
    const auto& [placement, local] = formOf(value);
    const Value padded = placement.parts.padPart(local, value.shape(), device_);
    const bool isBool = value.dtype() == DType::Bool;
    return record(value, Placement::whole(), cast(closed(isBool ? cast(padded, DType::U8) : padded), value.dtype()));
  }

  Value part(Value value, const Split& split) {
    const Placement wanted = Placement::split(split);
    if (const Value found = known(value, wanted)) return found;
    // A mask or a bias need never exist for the other devices' heads.
    const bool canNarrow = (isView(value.op()) || !dependence_.needsWeights(value)) &&
                           !formOf(value).placement.isSplit() && narrowing_ < kDeepestPart;
    const auto strategy = canNarrow ? splitStrategy(value.node(), Side::Result, value.index(), split) : std::nullopt;
    if (!strategy) return record(value, wanted, split.takePart(opened(value), device_));
    ++narrowing_;
    const Value narrowed = follow(value.node(), *strategy).result(value.index());
    --narrowing_;
    return record(value, wanted, narrowed);
  }

  /// Computes the whole results of a node that works along the split axis itself, without gathering its operand.
  /// Returns none for any other node.
  Values acrossTheSplit(const Node& node) {
    if (node.operands.empty()) return {};
    const auto [placement, x] = formOf(node.operands[0]);
    if (!placement.isSplit() || placement.parts.outer != 1) return {};
    const int64_t axis = placement.parts.axis;
    const auto first = static_cast<double>(placement.parts.stretchesOf(device_)[0].first);
    const auto isAlongSplit = [&] { return node.attributes.integer("axis") == axis; };
    if (node.op == Op::Gather && isAlongSplit() && isFloat(x.dtype())) {
      return {closed(apply(Op::Gather, {x, whole(node.operands[1]) - first}, node.attributes))};
    }
    if (node.op == Op::CrossEntropy && axis == 1) {
      return crossEntropy(x, whole(node.operands[1]), first, node.operands[0].dim(1));
    }
    if (node.op == Op::ReduceMax && node.attributes.ints("axes") == Ints{axis}) {
      return {reduce(Op::ReduceMax, sideBySide(reduce(Op::ReduceMax, x, {axis}), axis), {axis})};
    }
    if (node.op == Op::ArgMax && isAlongSplit()) {
      const Value maxima = sideBySide(reduce(Op::ReduceMax, x, {axis}), axis);
      const Value wins = equal(argMax(maxima, axis), static_cast<double>(device_));
      return {closed(select(wins, argMax(x, axis) + first, 0.0))};
    }
    return {};
  }

  /// Each device's own column, in that device's place among zeros.
  Value inOwnColumn(Value column, int64_t axis) const {
    const Split columns = Split::balanced(group_.size, group_.size).along(axis);
    return columns.padPart(column, replaced(column.shape(), axis, group_.size), device_);
  }
  Value sideBySide(Value column, int64_t axis) const { return closed(inOwnColumn(column, axis)); }

  /// Each device reduces its classes to a number for each row. Only those numbers and the label's logit travel.
  Values crossEntropy(Value logits, Value labels, double firstClass, int64_t classes) {
    const auto isAmong = [](Value label, int64_t count) {
      return lessEqual(0.0, label) & less(label, static_cast<double>(count));
    };
    const Node& own = local_.add(Op::CrossEntropy, {logits, labels - firstClass});
    const Value picked = select(isAmong(labels - firstClass, logits.dim(1)), own.result(1) - own.result(0), 0.0);
    const Value all = closed(concat({picked, inOwnColumn(own.result(1), 1)}, 1));
    const Value parts = sliceAxis(all, 1, 1, group_.size);
    const Value largest = reduce(Op::ReduceMax, parts, {1});
    const Value logSumExp = largest + log(sum(exp(parts - largest), {1}));
    return {select(isAmong(labels, classes), logSumExp - sliceAxis(all, 1, 0, 1), 0.0), logSumExp};
  }

  const Graph& graph_;
  const WeightSplits& splits_;
  Grouping group_;
  int64_t device_;
  Dependence dependence_;
  std::vector<std::vector<Form>> forms_;  // By value id. The first is the one that its node gave.
  std::set<int> feedsSplitLayer_;         // Value ids.
  Graph local_;
  int narrowing_ = 0;
};

}  // namespace

std::optional<Strategy> strategyFromOperand(const Node& node, size_t position, const Split& split) {
  if (std::optional<Strategy> strategy = splitStrategy(node, Side::Operand, position, split)) {
    return std::ranges::any_of(strategy->operands, &Placement::isSummed) ? std::nullopt : strategy;
  }
  const std::optional<Split> result = node.op == Op::Slice ? sliced(split, node) : std::nullopt;
  if (!result) return std::nullopt;
  return Strategy{{Placement::split(split)}, {Placement::split(*result)}};
}

Graph splitTensors(const Graph& forward, const WeightSplits& splits, const Mesh& mesh, int64_t device) {
  return TensorSplitter(forward, splits, mesh, device).run();
}

}  // namespace onnxfit
