#include "train/table.h"

#include "ir/builder.h"

namespace onnxfit {
namespace {

/// A scatter's updates: the axes of its indices, and then the others as they stand in `order`.
Value rowsOf(const Node& scatter, const Ints& order) {
  const int64_t first = scatter.attributes.integer("axis");
  const int64_t indexRank = scatter.operands[1].rank();
  Ints axes = range(first, first + indexRank);
  for (const int64_t axis : order) {
    if (axis != first) axes.push_back(axis < first ? axis : axis + indexRank - 1);
  }
  return transpose(scatter.operands[2], axes);
}

}  // namespace

std::optional<Table> Table::withGradient(Value gradient) {
  Table table;
  table.weightType_ = gradient.type();
  for (; gradient.op() == Op::Reshape || gradient.op() == Op::Transpose; gradient = gradient.operand(0)) {
    table.views_.push_back(&gradient.node());
  }
  if (gradient.size() == 0 || !table.collectLookups(gradient)) return std::nullopt;
  table.type_ = moveAxis(gradient, table.axis_, 0).type();
  return table;
}

bool Table::collectLookups(Value gradient) {
  // Terms of the sum, each with the transposition that brings it into line with the gradient.
  std::vector<std::pair<Value, Ints>> pending = {{gradient, range(0, gradient.rank())}};
  while (!pending.empty()) {
    const Node& term = pending.back().first.node();
    const Ints order = std::move(pending.back().second);
    pending.pop_back();
    if (term.op == Op::Add) {
      pending.insert(pending.end(), {{term.operands[1], order}, {term.operands[0], order}});
    } else if (term.op == Op::Transpose) {
      pending.emplace_back(term.operands[0], permuted(term.attributes.ints("order"), order));
    } else {
      if (term.op != Op::ScatterAdd || uniformValue(term.operands[0]) != 0) return false;
      const int64_t axis = inversePermutation(order)[term.attributes.integer("axis")];
      if (!lookups_.empty() && axis != axis_) return false;
      axis_ = axis;
      lookups_.push_back({{term.operands[1], rowsOf(term, order)}, term.attributes});
    }
  }
  return true;
}

int64_t Table::lookupCount() const {
  int64_t count = 0;
  for (const Lookup& lookup : lookups_) count += lookup.gradient.indices.size();
  return count;
}

// A listed row is moved about twice as often as one of a dense gradient.
int64_t Table::capacityFor(int64_t lookups) const { return 2 * lookups <= type_.shape[0] ? lookups : 0; }

TensorType Table::rowsType(int64_t count) const { return {type_.dtype, replaced(type_.shape, 0, count)}; }

RowList Table::coalesce(int64_t capacity, const std::optional<RowList>& earlier) const {
  std::vector<Lookup> terms = lookups_;
  if (earlier) terms.insert(terms.begin(), {*earlier, {}});
  Values indices;
  for (const Lookup& term : terms) indices.push_back(flat(term.gradient.indices));
  Graph& graph = indices[0].graph();
  const Node& unique = graph.add(Op::Unique, {concat(indices, 0)}, {{"size", type_.shape[0]}, {"capacity", capacity}});

  Value sums = full(graph, rowsType(capacity), 0);
  int64_t taken = 0;
  for (auto& [list, hints] : terms) {
    const Value places = reshape(sliceAxis(unique.result(1), 0, taken, list.indices.size()), list.indices.shape());
    taken += list.indices.size();
    hints.set("axis", int64_t{0});
    sums = apply(Op::ScatterAdd, {sums, places, list.rows}, hints);
  }
  return {unique.result(0), sums};
}

Value Table::timesLookedUp() const {
  Value times;
  for (const Lookup& lookup : lookups_) {
    const Value more = timesListed(lookup.gradient.indices);
    times = times ? times + more : more;
  }
  return times;
}

Value Table::timesListed(Value indices) const {
  Graph& graph = indices.graph();
  const Value ones = full(graph, {DType::F32, indices.shape()}, 1);
  return scatterAdd(full(graph, {DType::F32, {type_.shape[0]}}, 0), indices, ones, 0);
}

Value Table::take(Value whole, Value indices) const {
  const bool isColumn = isPlain() && whole.dim(0) == type_.shape[0];
  return gather(isColumn ? whole : asRows(broadcast(whole, weightType_.shape)), indices, 0);
}

Value Table::put(Value whole, const RowList& list) const {
  return asWeight(scatter(asRows(whole), list.indices, list.rows, 0, "last"));
}

Value Table::spread(const RowList& list) const {
  return asWeight(scatterAdd(full(list.rows.graph(), type_, 0), list.indices, list.rows, 0));
}

Value Table::alongRows(Value column) const {
  return asWeight(broadcast(reshape(column, replaced(Shape(type_.rank(), 1), 0, column.size())), type_.shape));
}

Value Table::asRows(Value whole) const {
  for (const Node* view : views_) {
    whole = view->op == Op::Reshape ? reshape(whole, view->operands[0].shape())
                                    : transpose(whole, inversePermutation(view->attributes.ints("order")));
  }
  return moveAxis(whole, axis_, 0);
}

Value Table::asWeight(Value rows) const {
  Value whole = moveAxis(rows, 0, axis_);
  for (auto view = views_.rbegin(); view != views_.rend(); ++view) {
    whole = (*view)->op == Op::Reshape ? reshape(whole, (*view)->types[0].shape)
                                       : transpose(whole, (*view)->attributes.ints("order"));
  }
  return whole;
}

}  // namespace onnxfit
