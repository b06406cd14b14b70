// An activation is stored in bfloat16 where that adds no new kind of error: it comes from products of rounded operands,
// and is on its way to being rounded for another. That leaves out the residual stream, masks, angles, statistics, all
// that the loss reads, and the weights' gradients.
#include "passes/precision_plan.h"

#include <algorithm>

#include "ir/attention.h"
#include "ir/builder.h"
#include "passes/with_casts.h"

namespace onnxfit {
namespace {

bool isFactor(const Node& node, size_t position) { return position < 2 && isLargeProduct(node); }
bool isTilewise(Op op) { return isElementwise(op) || op == Op::ReduceSum || op == Op::Fused; }

bool isSum(Value value) {
  if (value.op() == Op::Fused) value = value.node().attributes.graph("body").outputs[value.index()].value;
  return value.op() == Op::ReduceSum;
}

/// The gradient of an extremum finds the winners by equality, perhaps among recomputed values. So if an extremum
/// follows a product, the original and the recomputation must not be rounded at different places.
bool hasExtremumAfterProduct(const Graph& graph) {
  Values extrema;
  for (const Node* node : graph.nodes()) {
    const bool combines = node->op == Op::Scatter && node->attributes.text("combine") != "last";
    const bool isExtremum = combines || node->op == Op::ReduceMax || node->op == Op::ReduceMin;
    if (isExtremum && isFloat(node->types[0].dtype)) extrema.push_back(node->result());
  }
  const std::vector<bool> isBefore = findAncestors(graph, extrema);
  return std::ranges::any_of(graph.nodes(),
                             [&](const Node* node) { return isBefore[node->id] && isLargeProduct(*node); });
}

/// What a value flows into, through any number of nodes.
struct Destinations {
  bool product = false;  ///< A large product's factor.
  bool loss = false;     ///< The first root (the loss, if any), by a path through no such factor.

  void add(const Destinations& other) {
    product |= other.product;
    loss |= other.loss;
  }
};

/// By value id.
std::vector<Destinations> findDestinations(const Graph& graph) {
  std::vector<Destinations> destinations(graph.valueCount());
  if (const Values roots = graph.roots(); !roots.empty()) destinations[roots[0].id()].loss = true;
  for (auto place = graph.nodes().rbegin(); place != graph.nodes().rend(); ++place) {
    const Node& node = **place;
    Destinations ofNode;
    for (Value result : node.results()) ofNode.add(destinations[result.id()]);
    // A bucket's tensors are independent: each operand flows only into its own result.
    const bool isBucket = isCollective(node.op) && !isPointToPoint(node.op);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Destinations onward = isBucket ? destinations[node.result(i).id()] : ofNode;
      destinations[node.operands[i].id()].add(isFactor(node, i) ? Destinations{.product = true} : onward);
    }
  }
  return destinations;
}

/// For each value's id, whether it comes from large products or attention, and from no other full-size tensor.
std::vector<bool> findResultsOfProducts(const Graph& graph) {
  std::vector<bool> isResult(graph.valueCount());
  for (const Node* node : graph.nodes()) {
    bool hasRoundedSource = isLargeProduct(*node);
    bool hasExactSource = false;
    for (size_t i = hasRoundedSource ? 2 : 0; i < node->operands.size(); ++i) {
      const Value operand = node->operands[i];
      if (operand.dtype() != DType::F32 || operand.op() == Op::Broadcast) continue;
      (isResult[storageOf(operand).id()] ? hasRoundedSource : hasExactSource) = true;
    }
    const bool passesOn =
        isTilewise(node->op) || node->op == Op::MatMul || node->op == Op::Concat || isLargeProduct(*node);
    for (Value result : node->results()) {
      const bool isStatistic = !isAttentionGrad(node->op) && result.index() > 0;
      const bool follows = isAttention(node->op) ? !isStatistic : passesOn && hasRoundedSource && !hasExactSource;
      isResult[result.id()] = follows && !isSum(result) && result.dtype() == DType::F32;
    }
  }
  return isResult;
}

class Planner {
 public:
  Planner(const Graph& graph, const NodeTest& hasKernel)
      : graph_(graph),
        hasKernel_(hasKernel),
        plan_{std::vector<bool>(graph.valueCount()), std::vector<bool>(graph.valueCount())} {}

  PrecisionPlan run() {
    if (!hasExtremumAfterProduct(graph_)) chooseNarrowValues();
    for (const Node* node : graph_.nodes()) {
      for (size_t i = 0; i < node->operands.size() && !isView(node->op); ++i) {
        const Value stored = storageOf(node->operands[i]);
        if (plan_.isRoundedAtSource[stored.id()] || !plan_.readsBFloat16(*node, i)) continue;
        plan_.isRoundedAtSource[stored.id()] = plan_.isNarrow[stored.id()] || canRound(stored);
      }
    }
    return std::move(plan_);
  }

 private:
  void chooseNarrowValues() {
    const std::vector<Destinations> destinations = findDestinations(graph_);
    const std::vector<bool> isResult = findResultsOfProducts(graph_);
    std::vector<bool> needsFloat32(graph_.valueCount());
    for (Value root : graph_.roots()) needsFloat32[storageOf(root).id()] = true;
    for (auto place = graph_.nodes().rbegin(); place != graph_.nodes().rend(); ++place) {
      const Node& node = **place;
      if (isView(node.op)) continue;
      for (Value result : node.results()) {
        const int id = result.id();
        const bool isBetweenProducts = isResult[id] && destinations[id].product && !destinations[id].loss;
        plan_.isNarrow[id] = isBetweenProducts && !needsFloat32[id] && (node.op == Op::Concat || canRound(result));
      }
      for (size_t i = 0; i < node.operands.size(); ++i) {
        const int id = storageOf(node.operands[i]).id();
        if (isResult[id] && !plan_.readsBFloat16(node, i) && !canWiden(node, i)) needsFloat32[id] = true;
      }
    }
  }

  /// Whether the back end could run the node with one operand, or else one result, in bfloat16.
  bool hasKernelWith(const Node& node, size_t narrowSlot) const {
    if (node.operands.empty()) return false;
    Graph trial;
    Values operands;
    for (Value operand : node.operands) {
      const bool isNarrow = operands.size() == narrowSlot || isFactor(node, operands.size());
      const DType dtype = isNarrow ? DType::BF16 : operand.dtype();
      operands.push_back(input(trial, std::to_string(operands.size()), {dtype, operand.shape()}));
    }
    std::vector<WantedResult> results;
    for (size_t i = 0; i < node.types.size(); ++i) {
      results.push_back({i, operands.size() + i == narrowSlot ? DType::BF16 : node.types[i].dtype});
    }
    return hasKernel_(withCasts(node, operands, results));
  }

  bool canRound(Value result) const {
    return hasKernelWith(result.node(), result.node().operands.size() + result.index());
  }

  /// Norms and softmaxes keep their operands in float32.
  bool canWiden(const Node& node, size_t position) const {
    return (isTilewise(node.op) || isAttention(node.op)) && hasKernelWith(node, position);
  }

  const Graph& graph_;
  const NodeTest& hasKernel_;
  PrecisionPlan plan_;
};

}  // namespace

bool PrecisionPlan::readsBFloat16(const Node& node, size_t position) const {
  if (node.op == Op::Concat) return isNarrow[node.firstValueId];
  return isFactor(node, position) || isNarrow[storageOf(node.operands[position]).id()];
}

PrecisionPlan planPrecision(const Graph& graph, const NodeTest& hasKernel) { return Planner(graph, hasKernel).run(); }

}  // namespace onnxfit
