#include "compile/kernel_cost.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "ir/attention.h"
#include "ir/collective.h"
#include "ir/window.h"

namespace onnxfit {
namespace {

/// A broadcast is larger than the memory beneath it.
int64_t storedBytes(Value value) {
  const int64_t bytes = value.type().bytes();
  return isView(value.op()) ? std::min(bytes, storedBytes(value.operand(0))) : bytes;
}

/// The most of one operand or result that a kernel touches: a lookup and its gradient leave most of a table alone.
int64_t reachOf(const Node& node) {
  switch (node.op) {
    case Op::Gather:
    case Op::GatherConcat: return node.types[0].bytes();
    case Op::Scatter:
    case Op::ScatterAdd: return node.operands[2].type().bytes();
    case Op::BagSum: return node.operands[3].size() * node.operands[2].dim(1) * byteSize(node.types[0].dtype);
    default: return std::numeric_limits<int64_t>::max();
  }
}

}  // namespace

double operationsOf(const Node& node) {
  const auto product = [](int64_t outputs, int64_t depth) {
    return 2 * static_cast<double>(outputs) * static_cast<double>(depth);
  };
  if (node.op == Op::MatMul) return product(node.types[0].size(), node.operands[0].dim(-1));
  if (isAttention(node.op)) {
    const int64_t depths = node.operands[0].dim(3) + node.operands[2].dim(3);
    // A packed query is taken to see an equal share of the keys.
    const int64_t sequences = isPackedAttention(node.op) ? node.operands[countAttentionTensors(node.op)].dim(0) : 1;
    const int64_t scores = elementCount(node.operands[0].shape(), 0, 3) * ceilDiv(node.operands[1].dim(2), sequences);
    return product(scores, isAttentionGrad(node.op) ? 2 * depths : depths);
  }
  if (isConvolution(node.op)) {
    const SlidingWindow geometry(node);
    const int64_t channels = geometry.inputShape[1] / node.attributes.integer("groups");
    return product(elementCount(geometry.outputShape), channels * elementCount(geometry.window));
  }
  double total = 0;
  if (node.op == Op::Fused || node.op == Op::Scan) {
    for (const Node* inner : node.attributes.graph("body").nodes()) total += operationsOf(*inner);
  }
  return node.op == Op::Scan ? total * static_cast<double>(node.attributes.integer("turns")) : total;
}

double bytesMovedBy(const Node& node) {
  if (isCollective(node.op)) return 0;
  int64_t bytes = 0;
  for (const Values& values : {node.operands, node.results()}) {
    for (Value value : values) bytes += std::min(storedBytes(value), reachOf(node));
  }
  return static_cast<double>(bytes);
}

std::string kernelName(const Node& node) {
  constexpr size_t kMostListed = 5;
  std::vector<std::string_view> names;
  if (node.op == Op::ScatterFused || node.op == Op::Scan || isAttention(node.op)) names.push_back(nameOf(node.op));
  for (const Node* inner : node.attributes.has("body") ? node.attributes.graph("body").nodes() : std::vector{&node}) {
    if (inner->op != Op::Input && std::ranges::count(names, nameOf(inner->op)) == 0) names.push_back(nameOf(inner->op));
  }
  std::string text;
  for (size_t i = 0; i < names.size() && i < kMostListed; ++i) text += fmt::format("{}{}", i ? "+" : "", names[i]);
  return text;
}

std::string kernelShapes(const Node& node) {
  if (isPointToPoint(node.op)) return toString(wholeType(node, 0).shape);
  return fmt::format("{} -> {}", toString(node.operands[0].shape()), toString(node.types[0].shape));
}

}  // namespace onnxfit
