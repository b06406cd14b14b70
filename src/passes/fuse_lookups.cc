#include "passes/passes.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

Value asRows(Value x, int64_t width) { return reshape(x, {x.size() / width, width}); }

/// For each element of `stretched`, the position of the one in `shape` that it repeats.
Value positionsIn(Graph& graph, const Shape& shape, const Shape& stretched) {
  return flat(broadcast(reshape(iota(graph, {elementCount(shape)}, 0), shape), stretched));
}

/// The axis such that it and all later axes hold `width` elements together, if there is one.
std::optional<int64_t> rowAxis(const Shape& shape, int64_t width) {
  for (int64_t axis = std::ssize(shape); axis >= 0; --axis) {
    if (elementCount(shape, axis, std::ssize(shape)) == width) return axis;
  }
  return std::nullopt;
}

/// Matches patterns in the old graph, whose users are known, and builds their replacements in the new one.
class LookupFuser {
 public:
  using Rule = Values (LookupFuser::*)(const Node&);

  LookupFuser(const Graph& graph, const NodeTest& hasKernel)
      : graph_(graph), hasKernel_(hasKernel), users_(findUsers(graph)), copier_(graph, result_) {}

  Graph run(Rule rule) {
    for (const Node* node : graph_.nodes()) {
      copier_.copy(*node);
      result_.setOrigin(node->origin);
      const bool isEmpty = std::ranges::count(node->operands, 0, &Value::size) > 0;
      if (const Values fused = isEmpty ? Values() : (this->*rule)(*node); !fused.empty()) copier_.bind(*node, fused);
    }
    copier_.copyRoots();
    return withoutDeadNodes(std::move(result_));
  }

  Values fuseLookup(const Node& node) {
    if (node.op == Op::ReduceSum) return sumOfBags(node);
    if (node.op == Op::ScatterAdd) return scatterOfLookups(node);
    return node.op == Op::Concat ? concatOfLookups(node) : Values();
  }

  Values fuseScatter(const Node& group) {
    if (group.op != Op::Fused) return {};
    for (size_t position = 0; position < group.operands.size(); ++position) {
      const Value sparse = soleSource(group.operands[position]);
      if (!isAlongRows(sparse, Op::ScatterAdd) || uniformValue(sparse.operand(0)) != 0) continue;
      // With more updates than rows, the scatter is most of the work, and its own kernel parallelises better.
      const int64_t count = sparse.operand(1).size();
      if (count == 0 || count > sparse.dim(0)) continue;
      Values operands = copier_[group.operands];
      operands.erase(operands.begin() + static_cast<int64_t>(position));
      operands.insert(operands.begin(), {flat(copier_[sparse.operand(1)]),
                                         asRows(copier_[sparse.operand(2)], sparse.size() / sparse.dim(0))});
      return ifRunnable(group, Op::ScatterFused, operands, {{"body", withInputFirst(group, position)}});
    }
    return {};
  }

 private:
  /// What `x` is a reshape of, if nothing else reads it on the way.
  Value soleSource(Value x) const {
    while (users_[x.id()].size() == 1 && x.op() == Op::Reshape) x = x.operand(0);
    return users_[x.id()].size() == 1 ? x : Value();
  }

  static bool isAlongRows(Value x, Op op) { return x && x.op() == op && x.node().attributes.integer("axis") == 0; }

  Values ifRunnable(const Node& old, Op op, const Values& operands, const Attributes& attributes = {}) {
    const Node& fused = result_.add(op, operands, attributes);
    if (!hasKernel_(fused)) return {};
    Values results;
    for (Value result : fused.results()) results.push_back(reshape(result, old.types[result.index()].shape));
    return results;
  }

  /// The table and the indices, if `x` is rows of this width that were gathered for one reader.
  Values gatheredRows(Value x, int64_t width) {
    x = soleSource(x);
    if (!isAlongRows(x, Op::Gather) || x.operand(1).size() * width != x.size()) return {};
    return {asRows(copier_[x.operand(0)], width), flat(copier_[x.operand(1)])};
  }

  /// Like `gatheredRows`, for a broadcast that repeats whole rows.
  Values repeatedRows(Value x, int64_t width) {
    if (x.op() != Op::Broadcast) return {};
    const Value rows = x.operand(0);
    const std::optional<int64_t> axis = rowAxis(x.shape(), width);
    if (!axis || elementCount(rows.shape(), *axis, x.rank()) != width) return {};
    return {asRows(copier_[rows], width),
            positionsIn(result_, sublist(rows.shape(), 0, *axis), sublist(x.shape(), 0, *axis))};
  }

  /// One factor for each row, if `x` only repeats that factor along the row.
  Value rowFactors(Value x, int64_t width) {
    const std::optional<int64_t> axis = rowAxis(x.shape(), width);
    if (x.op() != Op::Broadcast || !axis || elementCount(x.operand(0).shape(), *axis, x.rank()) != 1) return {};
    return flat(broadcast(copier_[x.operand(0)], joined(sublist(x.shape(), 0, *axis), Shape(x.rank() - *axis, 1))));
  }

  /// BagSum's table, sources and perhaps weights.
  Values bagRows(Value x, int64_t width, bool mayRepeat) {
    const auto plainRows = [&](Value rows) {
      return mayRepeat && rows.op() == Op::Broadcast ? repeatedRows(rows, width) : gatheredRows(rows, width);
    };
    const Value product = soleSource(x);
    if (!product || product.op() != Op::Mul) return plainRows(x);
    for (size_t side = 0; side < 2; ++side) {
      Values rows = plainRows(product.operand(side));
      rows.push_back(rowFactors(product.operand(1 - side), width));
      if (rows.size() == 3 && rows.back()) return rows;
    }
    return {};
  }

  Values sumOfBags(const Node& sum) {
    const Value x = sum.operands[0];
    const int64_t axis = std::ranges::max(sum.attributes.ints("axes")) + 1;
    const int64_t width = elementCount(x.shape(), axis, x.rank());
    // Single numbers save no memory this way, and a long bag of them, such as a loss, needs ReduceSum's precision.
    Values operands = width > 1 ? bagRows(x, width, /*mayRepeat=*/false) : Values();
    if (operands.empty()) return {};
    const Shape bags = sublist(sum.types[0].shape, 0, axis);
    operands.insert(operands.begin(), {full(result_, {x.dtype(), {elementCount(bags), width}}, 0),
                                       positionsIn(result_, bags, sublist(x.shape(), 0, axis))});
    return ifRunnable(sum, Op::BagSum, operands);
  }

  Values scatterOfLookups(const Node& scatter) {
    if (!isAlongRows(scatter.result(), Op::ScatterAdd)) return {};
    const Value base = scatter.operands[0];
    const int64_t width = base.size() / base.dim(0);
    // A broadcast of rows of width 1 is not worth a lookup: each index would be as large as its row.
    Values operands = bagRows(scatter.operands[2], width, /*mayRepeat=*/width > 1);
    if (operands.empty()) return {};
    operands.insert(operands.begin(), {asRows(copier_[base], width), flat(copier_[scatter.operands[1]])});
    return ifRunnable(scatter, Op::BagSum, operands, scatter.attributes);
  }

  /// An operand of the Concat that is not a lookup becomes a table whose rows are all taken in order.
  Values concatOfLookups(const Node& concat) {
    const int64_t lines = elementCount(concat.types[0].shape, 0, concat.attributes.integer("axis"));
    std::vector<Values> parts;
    for (Value part : concat.operands) parts.push_back(gatheredRows(part, part.size() / lines));
    if (2 * std::ranges::count(parts, Values()) >= std::ssize(parts)) return {};
    Values operands;
    for (size_t i = 0; i < parts.size(); ++i) {
      const Value part = copier_[concat.operands[i]];
      if (parts[i].empty()) parts[i] = {asRows(part, part.size() / lines), iota(result_, {lines}, 0)};
      operands.insert(operands.end(), parts[i].begin(), parts[i].end());
    }
    return ifRunnable(concat, Op::GatherConcat, operands);
  }

  static std::shared_ptr<const Graph> withInputFirst(const Node& group, size_t position) {
    auto body = std::make_shared<Graph>();
    Values inputs;
    input(*body, std::to_string(position), group.operands[position].type());
    for (Value operand : group.operands) inputs.push_back(input(*body, std::to_string(inputs.size()), operand.type()));
    for (Value result : inlineGraph(group.attributes.graph("body"), *body, inputs)) {
      body->outputs.push_back({std::to_string(body->outputs.size()), result});
    }
    return body;
  }

  const Graph& graph_;
  const NodeTest& hasKernel_;
  std::vector<std::vector<const Node*>> users_;
  Graph result_;
  GraphCopier copier_;
};

}  // namespace

Graph fuseLookups(const Graph& graph, const NodeTest& hasKernel) {
  return LookupFuser(graph, hasKernel).run(&LookupFuser::fuseLookup);
}

Graph fuseScatters(const Graph& graph, const NodeTest& hasKernel) {
  return LookupFuser(graph, hasKernel).run(&LookupFuser::fuseScatter);
}

}  // namespace onnxfit
