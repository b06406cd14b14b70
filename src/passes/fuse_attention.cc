#include "passes/passes.h"

#include <map>

#include "ir/attention.h"
#include "ir/barrier.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

/// Bounds the registers of the kernel, and the depth of the search.
constexpr int kLargestBody = 48;

/// The x of `repeatHeads(x)`.
Value withoutRepeats(Value heads) {
  if (heads.op() != Op::Reshape || heads.operand(0).op() != Op::Broadcast) return heads;
  const Value single = heads.operand(0).operand(0);
  if (single.rank() != 5) return heads;
  const Shape shape = replaced(heads.shape(), 1, single.dim(1));
  const bool isRepetition = single.shape() == Shape{shape[0], shape[1], 1, shape[2], shape[3]} &&
                            replaced(heads.operand(0).shape(), 2, 1) == single.shape();
  return isRepetition ? reshape(single, shape) : heads;
}

Shape longAxes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

/// Whether `x` is a view that strides can express even if its operand is a broadcast.
bool isStridedView(Value x) {
  return isView(x.op()) && (x.op() != Op::Reshape || longAxes(x.shape()) == longAxes(x.operand(0).shape()));
}

Value beneathViews(Value x) { return isStridedView(x) ? beneathViews(x.operand(0)) : x; }

/// Applies to `other` the chain of views that leads from `beneathViews(x)` to `x`.
Value viewedLike(Value x, Value other) {
  if (!isStridedView(x)) return other;
  return apply(x.op(), {viewedLike(x.operand(0), other)}, x.node().attributes, {{other.dtype(), x.shape()}});
}

/// Looks through barriers too, since they also keep the order of the elements.
Value beneathReshapes(Value x) { return x.op() == Op::Reshape || isBarrier(x) ? beneathReshapes(x.operand(0)) : x; }

/// A graph that computes terms from views of smaller tensors. All its values have the scores' shape.
class MaskBody {
 public:
  explicit MaskBody(const NodeTest& canFuse) : canFuse_(canFuse) {}

  void addTerm(Value term) { graph_->outputs.push_back({std::to_string(graph_->outputs.size()), absorb(term)}); }
  const Values& operands() const { return operands_; }
  std::shared_ptr<const Graph> graph() const { return graph_; }

 private:
  Value absorb(Value x) {
    Value& inner = inner_[x.id()];
    if (inner) return inner;
    if (const Node& draws = beneathReshapes(x).node(); draws.op == Op::Random && draws.operands.size() == 1) {
      return inner = apply(Op::Random, {newInput(draws.operands[0])}, draws.attributes, {x.type()});
    }
    const Node& source = beneathViews(x).node();
    const bool isLarge = source.types[0].size() >= x.dim(2) * x.dim(3);
    if (!isElementwise(source.op) || !isLarge || !canFuse_(source) || ++absorbed_ > kLargestBody) {
      return inner = newInput(x);
    }
    Values operands;
    for (Value operand : source.operands) operands.push_back(absorb(viewedLike(x, operand)));
    return inner = apply(source.op, operands, source.attributes, {x.type()});
  }

  Value newInput(Value outer) {
    operands_.push_back(outer);
    return input(*graph_, std::to_string(operands_.size() - 1), outer.type());
  }

  const NodeTest& canFuse_;
  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  std::map<int, Value> inner_;
  Values operands_;
  int absorbed_ = 0;
};

}  // namespace

Graph fuseIntoAttention(const Graph& graph, const NodeTest& canFuse) {
  return rewrite(graph, [&](const Node& node) {
    if (!isAttention(node.op) || node.attributes.has("body")) return Values();
    MaskBody body(canFuse);
    Values operands = node.operands;
    for (size_t i = firstAttentionTerm(node.op); i < operands.size(); ++i) body.addTerm(operands[i]);
    operands.resize(firstAttentionTerm(node.op));
    operands.insert(operands.end(), body.operands().begin(), body.operands().end());
    for (const size_t i : {1, 2}) operands[i] = withoutRepeats(operands[i]);
    Attributes attributes = node.attributes;
    attributes.set("body", body.graph());
    return node.graph->add(node.op, operands, attributes).results();
  });
}

}  // namespace onnxfit
