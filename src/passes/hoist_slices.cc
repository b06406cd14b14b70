#include "passes/passes.h"

#include <algorithm>
#include <optional>

#include "ir/builder.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

/// A range along the middle axis of a tensor that is seen as [outer, size, the rest].
struct Cut {
  int64_t outer;
  int64_t size;
  int64_t start;
  int64_t count;

  bool operator==(const Cut&) const = default;
  int64_t inner(Value x) const { return x.size() / (outer * size); }
  bool keepsWholeRows(Value matrix) const { return matrix.rank() == 2 && matrix.dim(0) % (outer * size) == 0; }
  Shape shapeOf(Value x) const { return {outer, count, inner(x)}; }
};

/// A slice is hoisted only if it drops at least half of one axis, which pays for copying the operands that it then
/// cuts. That axis must not be the first, because examples may be dealt out to replicas.
std::optional<Cut> cutOf(const Node& node) {
  if (node.op != Op::Slice || node.types[0].size() == 0) return std::nullopt;
  const Shape& whole = node.operands[0].shape();
  const Shape& part = node.types[0].shape;
  const int64_t axis = std::ranges::mismatch(whole, part).in1 - whole.begin();
  if (axis == 0 || axis == std::ssize(whole) || replaced(part, axis, whole[axis]) != whole ||
      2 * part[axis] > whole[axis] || node.attributes.ints("step") != Ints(whole.size(), 1)) {
    return std::nullopt;
  }
  return Cut{elementCount(whole, 0, axis), whole[axis], node.attributes.ints("start")[axis], part[axis]};
}

/// How many of the node's first operands the cut moves on to. 0 means that the cut cannot pass the node.
size_t countCutOperands(const Node& node, const Cut& cut) {
  if (isElementwise(node.op) || node.op == Op::Reshape) return node.operands.size();
  const bool isRowwise = node.op == Op::MatMul || node.op == Op::LayerNorm;
  return isRowwise && cut.keepsWholeRows(node.result()) && node.operands[0].size() > 0 ? 1 : 0;
}

class Hoister {
 public:
  explicit Hoister(const Graph& graph)
      : graph_(graph), cuts_(graph.nodes().size()), parts_(cuts_.size()), copier_(graph, result_) {}

  Graph run() {
    findCuts();
    dropCutsThatSpareNoProduct();
    for (const Node* node : graph_.nodes()) {
      result_.setOrigin(node->origin);
      if (cuts_[node->id]) {
        parts_[node->id] = computePart(*node, *cuts_[node->id]);
      } else if (node->op == Op::Slice && cuts_[node->operands[0].node().id]) {
        copier_.bind(node->result(), reshape(parts_[node->operands[0].node().id], node->types[0].shape));
      } else {
        copier_.copy(*node);
      }
    }
    copier_.copyRoots();
    return withoutDeadNodes(result_);
  }

 private:
  /// The part of `x` that `user` needs, or none if it needs all of `x`.
  std::optional<Cut> need(const Node* user, Value x) const {
    if (user == nullptr) return std::nullopt;
    const std::optional<Cut>& cut = cuts_[user->id];
    if (!cut) return cutOf(*user);
    const auto whole = std::span(user->operands).subspan(countCutOperands(*user, *cut));
    return std::ranges::count(whole, x) == 0 ? cut : std::nullopt;
  }

  void findCuts() {
    const std::vector<std::vector<const Node*>> users = findUsers(graph_);
    for (auto place = graph_.nodes().rbegin(); place != graph_.nodes().rend(); ++place) {
      const Node& node = **place;
      const std::vector<const Node*>& readers = users[node.firstValueId];
      const std::optional<Cut> cut = readers.empty() ? std::nullopt : need(readers[0], node.result());
      if (!cut || countCutOperands(node, *cut) == 0) continue;
      const auto agrees = [&](const Node* user) { return need(user, node.result()) == cut; };
      const auto needsOtherResult = [&](Value result) { return result.index() > 0 && !users[result.id()].empty(); };
      if (std::ranges::all_of(readers, agrees) && std::ranges::none_of(node.results(), needsOtherResult)) {
        cuts_[node.id] = cut;
      }
    }
  }

  /// A cut that shrinks no matmul gains little, and would hide shapes that later passes match, such as a mask's.
  void dropCutsThatSpareNoProduct() {
    const auto isCut = [&](Value operand) { return cuts_[operand.node().id].has_value(); };
    std::vector<bool> stays(cuts_.size());
    const auto staysCut = [&](Value operand) { return isCut(operand) && stays[operand.node().id]; };
    for (const Node* node : graph_.nodes()) {
      stays[node->id] = cuts_[node->id] && (node->op == Op::MatMul || std::ranges::any_of(node->operands, staysCut));
    }
    for (const Node* node : graph_.nodes()) {
      if (!stays[node->id]) cuts_[node->id].reset();
    }
  }

  Value partOf(Value old, const Cut& cut) const {
    if (cuts_[old.node().id]) return parts_[old.node().id];
    const Value x = copier_[old];
    // A repeated row, such as a bias, stays a view.
    if (x.op() == Op::Broadcast) {
      const Value row = x.operand(0);
      if (row.size() == 1 || (row.size() == row.dim(-1) && cut.inner(x) == row.size())) {
        return broadcast(reshape(row, {1, 1, row.size()}), cut.shapeOf(x));
      }
    }
    return sliceAxis(reshape(x, {cut.outer, cut.size, cut.inner(x)}), 1, cut.start, cut.count);
  }

  Value computePart(const Node& node, const Cut& cut) {
    const Shape shape = cut.shapeOf(node.result());
    Values operands = copier_[node.operands];
    for (size_t i = 0; i < countCutOperands(node, cut); ++i) operands[i] = partOf(node.operands[i], cut);
    if (node.op == Op::Reshape) return operands[0];
    if (isElementwise(node.op)) return apply(node.op, operands, node.attributes, {{node.types[0].dtype, shape}});
    const int64_t columns = node.operands[0].dim(1);
    operands[0] = reshape(operands[0], {operands[0].size() / columns, columns});
    return reshape(result_.add(node.op, operands, node.attributes).result(), shape);
  }

  const Graph& graph_;
  std::vector<std::optional<Cut>> cuts_;  // By node id: the part of its first result that is needed.
  Values parts_;                          // By node id: that part's value, with three axes.
  Graph result_;
  GraphCopier copier_;
};

}  // namespace

Graph hoistSlices(const Graph& graph) { return Hoister(withoutDeadNodes(graph)).run(); }

}  // namespace onnxfit
