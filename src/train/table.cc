#include "train/table.h"

#include "ir/builder.h"

namespace onnxfit {
namespace {

Value flat(Value x) { return reshape(x, {x.size()}); }

/// A scatter's updates, with the axes of its indices first.
Value rowsOf(const Node& scatter) {
  const Value updates = scatter.operands[2];
  const int64_t first = scatter.attributes.integer("axis");
  const int64_t end = first + scatter.operands[1].rank();
  return transpose(updates, joined(joined(range(first, end), range(0, first)), range(end, updates.rank())));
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
  // A loop, because an unrolled model may have more lookups than the call stack has room for.
  for (Values pending = {gradient}; !pending.empty();) {
    const Node& term = pending.back().node();
    pending.pop_back();
    if (term.op == Op::Add) {
      pending.insert(pending.end(), term.operands.rbegin(), term.operands.rend());
      continue;
    }
    if (term.op != Op::ScatterAdd || uniformValue(term.operands[0]) != 0) return false;
    if (!scatters_.empty() && term.attributes.integer("axis") != axis_) return false;
    axis_ = term.attributes.integer("axis");
    scatters_.push_back(&term);
  }
  return true;
}

int64_t Table::lookupCount() const {
  int64_t count = 0;
  for (const Node* scatter : scatters_) count += scatter->operands[1].size();
  return count;
}

// A listed row is moved about twice as often as one of a dense gradient.
int64_t Table::capacityFor(int64_t lookups) const { return 2 * lookups <= type_.shape[0] ? lookups : 0; }

TensorType Table::rowsType(int64_t count) const { return {type_.dtype, replaced(type_.shape, 0, count)}; }

RowList Table::coalesce(int64_t capacity, const std::optional<RowList>& earlier) const {
  Graph& graph = *scatters_[0]->graph;
  Values lists;
  if (earlier) lists.push_back(earlier->indices);
  for (const Node* scatter : scatters_) lists.push_back(flat(scatter->operands[1]));
  const Node& unique = graph.add(Op::Unique, {concat(lists, 0)}, {{"size", type_.shape[0]}, {"capacity", capacity}});

  Value sums = full(graph, rowsType(capacity), 0);
  int64_t taken = 0;
  const auto add = [&](const RowList& list, Attributes hints) {
    const Value places = reshape(sliceAxis(unique.result(1), 0, taken, list.indices.size()), list.indices.shape());
    taken += list.indices.size();
    hints.set("axis", int64_t{0});
    sums = apply(Op::ScatterAdd, {sums, places, list.rows}, std::move(hints));
  };
  if (earlier) add(*earlier, {});
  for (const Node* scatter : scatters_) add({scatter->operands[1], rowsOf(*scatter)}, scatter->attributes);
  return {unique.result(0), sums};
}

Value Table::timesLookedUp() const {
  Value times;
  for (const Node* scatter : scatters_) {
    const Value more = timesListed(scatter->operands[1]);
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
  const bool isColumn = views_.empty() && axis_ == 0 && whole.dim(0) == type_.shape[0];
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
