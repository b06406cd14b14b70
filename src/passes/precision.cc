#include "passes/passes.h"

#include "ir/builder.h"
#include "ir/rewrite.h"
#include "passes/precision_plan.h"
#include "passes/with_casts.h"

namespace onnxfit {
namespace {

class Lowerer {
 public:
  Lowerer(const Graph& graph, const PrecisionPlan& plan)
      : graph_(graph),
        plan_(plan),
        isReadAsFloat32_(graph.valueCount()),
        rounded_(graph.valueCount()),
        copier_(graph, result_) {
    for (Value root : graph.roots()) isReadAsFloat32_[storageOf(root).id()] = true;
    for (const Node* node : graph.nodes()) {
      for (size_t i = 0; i < node->operands.size() && !isView(node->op); ++i) {
        if (!plan.readsBFloat16(*node, i)) isReadAsFloat32_[storageOf(node->operands[i]).id()] = true;
      }
    }
  }

  Graph run() {
    for (const Node* node : graph_.nodes()) {
      if (!isView(node->op)) add(*node);
    }
    for (Value root : graph_.roots()) exact(root);
    copier_.copyRoots();
    return std::move(result_);
  }

 private:
  // Views are added when first read, in the precision that the reader wants.

  Value exact(Value old) {
    if (!copier_[old]) {
      exact(old.operand(0));
      copier_.copy(old.node());
    }
    return copier_[old];
  }

  Value rounded(Value old) {
    if (rounded_[old.id()]) return rounded_[old.id()];
    // A separate Cast goes beneath a Transpose, so that the forward and the backward product share it.
    const bool passesView = old.op() == Op::Transpose || old.op() == Op::Broadcast ||
                            (isView(old.op()) && plan_.isRoundedAtSource[storageOf(old).id()]);
    const Value source = passesView ? rounded(old.operand(0)) : exact(old);
    const Attributes attributes = passesView ? old.node().attributes : Attributes();
    return rounded_[old.id()] =
               apply(passesView ? old.op() : Op::Cast, {source}, attributes, {{DType::BF16, old.shape()}});
  }

  /// The node's results in order, followed by bfloat16 copies of those that are wanted in both precisions.
  std::vector<WantedResult> wantedResults(const Node& node) const {
    std::vector<WantedResult> results;
    for (Value result : node.results()) {
      const bool isReplaced = plan_.isRoundedAtSource[result.id()] && !isReadAsFloat32_[result.id()];
      results.push_back({results.size(), isReplaced ? DType::BF16 : result.dtype()});
    }
    for (size_t i = 0; i < node.types.size(); ++i) {
      const int id = node.result(i).id();
      if (plan_.isRoundedAtSource[id] && isReadAsFloat32_[id]) results.push_back({i, DType::BF16});
    }
    return results;
  }

  void add(const Node& old) {
    result_.setOrigin(old.origin);
    Values operands;
    bool converts = false;
    for (size_t i = 0; i < old.operands.size(); ++i) {
      const bool isNarrow = plan_.readsBFloat16(old, i);
      operands.push_back(isNarrow ? rounded(old.operands[i]) : exact(old.operands[i]));
      converts |= isNarrow && old.op != Op::MatMul;
    }
    for (Value result : old.results()) converts |= plan_.isRoundedAtSource[result.id()];

    const std::vector<WantedResult> wanted = wantedResults(old);
    const Node& node = converts && old.op != Op::Concat ? withCasts(old, operands, wanted)
                                                        : result_.add(old.op, operands, old.attributes, old.types);
    for (Value result : node.results()) {
      const Value original = old.result(wanted[result.index()].index);
      if (result.dtype() == original.dtype()) {
        copier_.bind(original, result);
      } else {
        rounded_[original.id()] = result;
      }
    }
  }

  const Graph& graph_;
  const PrecisionPlan& plan_;
  std::vector<bool> isReadAsFloat32_;  // By value id, as is `rounded_`.
  Values rounded_;
  Graph result_;
  GraphCopier copier_;
};

}  // namespace

Graph lowerToBFloat16(const Graph& graph, const NodeTest& hasKernel) {
  const Graph live = withoutDeadNodes(graph);
  const PrecisionPlan plan = planPrecision(live, hasKernel);
  return Lowerer(live, plan).run();
}

}  // namespace onnxfit
