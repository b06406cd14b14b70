#include <cmath>
#include <map>

#include "ir/attention.h"
#include "ir/builder.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "reference/oracle.h"

namespace onnxfit {
namespace {

/// Propagates constants on the part of square matrices above their diagonal, where a query meets a later key.
class FutureValues {
 public:
  bool isHidden(Value bias) { return bias.dim(-2) == bias.dim(-1) && of(bias) == kHidden; }

 private:
  static constexpr double kHidden = -std::numeric_limits<double>::infinity();
  static constexpr int64_t kLargestEvaluated = 1 << 24;
  using Known = std::optional<double>;

  static Shape matrixOf(Value x) { return {x.rank() > 1 ? x.dim(-2) : 1, x.rank() > 0 ? x.dim(-1) : 1}; }
  /// A bias this low hides a key whatever its score is.
  static double level(double x) { return x <= -1e9 ? kHidden : x; }

  bool isConstant(Value x) {
    if (isLeaf(x.op()) || isCollective(x.op())) return x.op() == Op::Constant;
    if (!isConstant_.contains(x.id()))
      isConstant_[x.id()] = std::ranges::all_of(x.node().operands, [&](Value each) { return isConstant(each); });
    return isConstant_[x.id()];
  }

  Known of(Value x) {
    if (!known_.contains(x.id())) known_[x.id()] = find(x);
    return known_[x.id()];
  }

  Known find(Value x) {
    if (x.op() == Op::Broadcast || (x.op() == Op::Reshape && matrixOf(x) == matrixOf(x.operand(0))))
      return of(x.operand(0));
    if (x.size() > 0 && x.size() <= kLargestEvaluated && isConstant(x)) return evaluated(x);
    if (!isElementwise(x.op())) return std::nullopt;
    std::vector<Known> in;
    for (const Value operand : x.node().operands) in.push_back(of(operand));
    const auto has = [&](double value) { return std::ranges::count(in, Known(value)) > 0; };
    if (x.op() == Op::Select) return in[0] ? in[in[0] != 0 ? 1 : 2] : in[1] == in[2] ? in[1] : std::nullopt;
    if ((x.op() == Op::And || (x.op() == Op::Mul && !isFloat(x.dtype()))) && has(0)) return 0;
    if (x.op() == Op::Or && x.dtype() == DType::Bool && has(1)) return 1;
    if ((x.op() == Op::Add || x.op() == Op::Min) && isFloat(x.dtype()) && has(kHidden)) return kHidden;
    if (has(kHidden) || std::ranges::count(in, Known()) > 0) return std::nullopt;
    Graph scalars;
    Values operands;
    for (const Value operand : x.node().operands)
      operands.push_back(constant(scalars, Tensor::scalar(operand.dtype(), in[operands.size()].value_or(0))));
    return evaluated(apply(x.op(), operands, x.node().attributes, {{x.dtype(), {}}}));
  }

  static Known evaluated(Value x) {
    const Tensor values = reference::Evaluator(nullptr)(x);
    const int64_t rows = matrixOf(x)[0];
    const int64_t columns = matrixOf(x)[1];
    Known common;
    for (int64_t i = 0; i < values.size(); ++i) {
      if (rows > 1 && columns > 1 && i % columns <= i / columns % rows) continue;
      const double value = isFloat(x.dtype()) ? level(values.real(i)) : values.real(i);
      if (common.value_or(value) != value) return std::nullopt;
      common = value;
    }
    return common;
  }

  std::map<int, Known> known_;
  std::map<int, bool> isConstant_;
};

}  // namespace

Graph markRounded(const Graph& graph, const NodeTest& wantsRounded) {
  FutureValues future;
  return rewrite(graph, [&](const Node& node) {
    const bool attends = node.op == Op::Attention || node.op == Op::AttentionGrad;
    if (!(attends || isConvolution(node.op)) || node.types[0].dtype != DType::F32 || !wantsRounded(node))
      return Values();
    Attributes attributes = node.attributes;
    attributes.set("rounded", int64_t{1});
    if (attends && future.isHidden(node.operands[firstAttentionTerm(node.op)])) attributes.set("causal", int64_t{1});
    return node.graph->add(node.op, node.operands, attributes, node.types).results();
  });
}

}  // namespace onnxfit
