#include "layout/assign.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

using Order = std::optional<Ints>;

Order orderOf(Form form, int64_t rank) {
  if (form == Form::RowMajor) return range(0, rank);
  return form == Form::ChannelsLast ? Order(channelsLastOrder(rank)) : std::nullopt;
}

bool satisfies(const Shape& shape, const Ints& strides, Form form) {
  if (const Order order = orderOf(form, std::ssize(shape))) {
    return sameStrides(shape, strides, stridesInOrder(shape, *order));
  }
  return form == Form::Any || shape.empty() || shape.back() == 1 || strides.back() == 1;
}

int64_t countLongAxes(const Shape& shape) {
  return std::ranges::count_if(shape, [](int64_t size) { return size > 1; });
}

/// For each value, the order of axes that its first reader with a preference wants, which spares that reader a copy.
std::vector<Order> findWishes(const Graph& graph, const LayoutRules& rules) {
  std::vector<Order> wishes(graph.valueCount());
  std::vector<bool> isPackedView(graph.nodes().size());
  for (Value root : graph.roots()) wishes[root.id()] = range(0, root.rank());
  for (auto place = graph.nodes().rbegin(); place != graph.nodes().rend(); ++place) {
    const Node& node = **place;
    const Order& ofResult = wishes[node.firstValueId];
    for (size_t position = 0; position < node.operands.size(); ++position) {
      const Value operand = node.operands[position];
      Order wish;
      if (const std::optional<Packing> packing = rules.packing(node, position)) {
        // A packing describes the axes as they are before the Reshape that joins its blocks.
        isPackedView[operand.node().id] = operand.op() == Op::Reshape;
        const Value digits = operand.op() == Op::Reshape ? operand.operand(0) : operand;
        if (digits.shape() == packing->digitShape()) wishes[digits.id()] = packing->digitOrder();
      } else if (node.op == Op::Transpose && ofResult) {
        wish = permuted(node.attributes.ints("order"), *ofResult);
      } else if (node.op == Op::Reshape && !isPackedView[node.id] &&
                 countLongAxes(node.types[0].shape) < countLongAxes(operand.shape())) {
        wish = range(0, operand.rank());
      } else if (!isView(node.op)) {
        wish = orderOf(rules.operand(node, position), operand.rank());
      }
      if (wish) wishes[operand.id()] = wish;
    }
  }
  return wishes;
}

/// A convolution's result may have many more channels than the operand whose order it would inherit. So without a wish
/// of its own, it takes one from beyond the elementwise work that follows it.
void lookAheadOfConvolutions(const Graph& graph, std::vector<Order>& wishes) {
  std::vector<Order> later = wishes;
  for (auto place = graph.nodes().rbegin(); place != graph.nodes().rend(); ++place) {
    const Node& node = **place;
    if (isConvolution(node.op)) wishes[node.firstValueId] = later[node.firstValueId];
    if (isConvolution(node.op) || isView(node.op)) continue;
    for (const Value result : node.results()) {
      for (const Value operand : node.operands) {
        if (!wishes[operand.id()] && later[result.id()] && operand.shape() == result.shape())
          later[operand.id()] = later[result.id()];
      }
    }
  }
}

class Assigner {
 public:
  Assigner(const Graph& graph, const LayoutRules& rules)
      : graph_(graph),
        rules_(rules),
        users_(findUsers(graph)),
        wishes_(findWishes(graph, rules)),
        copier_(graph, result_.graph) {
    lookAheadOfConvolutions(graph, wishes_);
  }

  LaidOutGraph run() {
    for (const Node* node : graph_.nodes()) {
      result_.graph.setOrigin(node->origin);
      isView(node->op) ? addView(*node) : addStored(*node);
    }
    copier_.copyRoots();
    for (NamedValue& output : result_.graph.outputs) output.value = whole(output.value);
    for (NamedValue& update : result_.graph.updates) update.value = whole(update.value);
    return std::move(result_);
  }

 private:
  void record(Value value, View view) {
    result_.views.resize(result_.graph.valueCount());
    if (!result_.views[value.id()].storage) result_.views[value.id()] = std::move(view);
  }

  /// Adds a view. Unlike the builder, this never merges views, so each View follows from its operand's.
  Value viewOf(Value operand, Op op, const Attributes& attributes, const TensorType& type) {
    if (!canViewThrough(op, operand.shape(), result_.viewOf(operand))) operand = unblocked(operand);
    const Value value = apply(op, {operand}, attributes, {type});
    record(value, viewThrough(value.node(), result_.viewOf(operand)));
    return value;
  }

  Value reshaped(Value value, const Shape& shape) {
    return value.shape() == shape ? value : viewOf(value, Op::Reshape, {}, {value.dtype(), shape});
  }

  Value transposed(Value value, const Ints& order) { return viewOf(value, Op::Transpose, {{"order", order}}, {}); }

  Value copy(Value value, const Ints& order) {
    const Value copied = apply(Op::Copy, {unblocked(value)}, {{"order", order}});
    record(copied, {copied, stridesInOrder(value.shape(), order)});
    return copied;
  }

  /// The value with strides for its own shape, copied if need be.
  Value unblocked(Value value) {
    const std::optional<Shape> blocked = result_.viewOf(value).blockedShape;
    return blocked ? reshaped(copy(reshaped(value, *blocked), range(0, std::ssize(*blocked))), value.shape()) : value;
  }

  Value inForm(Value value, Form form) {
    value = unblocked(value);
    if (satisfies(value.shape(), result_.viewOf(value).strides, form)) return value;
    return copy(value, orderOf(form, value.rank()).value_or(range(0, value.rank())));
  }

  Value inPacking(Value value, const Packing& packing) {
    const Value packed =
        inForm(transposed(reshaped(value, packing.digitShape()), packing.digitOrder()), Form::RowMajor);
    return reshaped(transposed(packed, inversePermutation(packing.digitOrder())), value.shape());
  }

  Value whole(Value value) {
    value = unblocked(value);
    const Value storage = result_.viewOf(value).storage;
    if (isLeaf(storage.op()) || storage.size() != value.size()) return copy(value, range(0, value.rank()));
    return inForm(value, Form::RowMajor);
  }

  void addView(const Node& old) {
    Value operand = copier_[old.operands[0]];
    // Copy a blocked operand now, so that all its readers share one copy instead of making one each.
    if (old.op != Op::Reshape && users_[old.operands[0].id()].size() > 1) operand = unblocked(operand);
    copier_.bind(old.result(), viewOf(operand, old.op, old.attributes, old.types[0]));
  }

  /// The order of the largest operand of that rank that is not a broadcast.
  Ints inheritedOrder(const Node& node, int64_t rank) const {
    Ints order = range(0, rank);
    int64_t largest = 0;
    for (Value operand : node.operands) {
      const Ints& strides = result_.viewOf(operand).strides;
      if (std::ssize(strides) != rank || result_.viewOf(operand).blockedShape || operand.size() <= largest ||
          contains(strides, 0))
        continue;
      largest = operand.size();
      order = memoryOrder(strides);
    }
    return order;
  }

  View viewOfResult(const Node& old, Value value) const {
    if (const std::optional<Packing> packing = rules_.packing(old, old.operands.size() + value.index())) {
      const Shape shape = packing->digitShape();
      return reshapedView({value, stridesInOrder(shape, packing->digitOrder())}, shape, value.shape());
    }
    const Form form = isLeaf(old.op) ? Form::RowMajor : rules_.result(old, value.index());
    const Order& wish = wishes_[old.firstValueId + value.index()];
    const Ints strides = stridesInOrder(value.shape(), wish ? *wish : inheritedOrder(value.node(), value.rank()));
    if (rules_.followsReaders && satisfies(value.shape(), strides, form)) return {value, strides};
    return {value, stridesInOrder(value.shape(), orderOf(form, value.rank()).value_or(range(0, value.rank())))};
  }

  void addStored(const Node& old) {
    Values operands = copier_[old.operands];
    for (size_t i = 0; i < operands.size(); ++i) {
      const std::optional<Packing> packing = rules_.packing(old, i);
      operands[i] = packing ? inPacking(operands[i], *packing) : inForm(operands[i], rules_.operand(old, i));
    }
    const Node& node = result_.graph.addLike(old, operands);
    for (Value value : node.results()) record(value, viewOfResult(old, value));
    copier_.bind(old, node.results());
  }

  const Graph& graph_;
  const LayoutRules& rules_;
  std::vector<std::vector<const Node*>> users_;
  std::vector<Order> wishes_;
  LaidOutGraph result_;
  GraphCopier copier_;
};

}  // namespace

LaidOutGraph assignLayouts(const Graph& graph, const LayoutRules& rules) { return Assigner(graph, rules).run(); }

}  // namespace onnxfit
