#include "reference/oracle.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "base/error.h"
#include "base/limits.h"
#include "base/random.h"
#include "ir/collective.h"
#include "ir/composites.h"
#include "ir/index_check.h"
#include "ir/plugin.h"
#include "ir/rewrite.h"
#include "reference/collectives.h"
#include "reference/cost.h"
#include "reference/families.h"

namespace onnxfit::reference {
namespace {

using Known = std::unordered_map<const Node*, Tensors>;
using Leaves = std::function<Tensor(const Node&)>;

/// The nodes that a value needs and that are not known yet, in an order that can run.
std::vector<const Node*> missingFor(Value value, const Known& known) {
  std::vector<const Node*> missing;
  std::unordered_set<const Node*> seen;
  const auto need = [&](const Node& node) {
    if (!known.contains(&node) && seen.insert(&node).second) missing.push_back(&node);
  };
  need(value.node());
  for (size_t next = 0; next < missing.size(); ++next) {
    for (Value operand : missing[next]->operands) need(operand.node());
  }
  std::ranges::sort(missing, {}, &Node::id);
  return missing;
}

void compute(const std::vector<const Node*>& nodes, const Leaves& leaves, Known& known) {
  for (const Node* node : nodes) {
    Tensors operands;
    for (Value operand : node->operands) operands.push_back(known.at(&operand.node())[operand.index()]);
    known[node] = node->op == Op::Input || node->op == Op::State ? Tensors{leaves(*node)} : evaluate(*node, operands);
  }
}

/// Unlike an Evaluator, which serves the compiler, this function has no limit on its work.
Tensor compute(Value value, const Leaves& leaves, Known& known) {
  compute(missingFor(value, known), leaves, known);
  return known[&value.node()][value.index()];
}

Tensors evaluateComposite(const Node& node, const Tensors& operands) {
  const Graph alone = isolate(node);
  const Node& copy = alone.outputs[0].value.node();
  const auto operandFor = [&](const Node& input) { return operands[input.id]; };
  Known known;
  Tensors results;
  for (Value result : decompose(copy, copy.operands)) results.push_back(compute(result, operandFor, known));
  return results;
}

Tensor checkIndices(const Node& node, const Tensor& indices) {
  const IndexCheck rule(node);
  for (int64_t i = 0; i < indices.size(); ++i) rule.check(indices.integer(i));
  return indices;
}

Tensors unique(const Node& node, const Tensor& indices) {
  std::map<int64_t, int64_t> placeOf;
  for (const int64_t index : indices.integers()) {
    if (index >= 0 && index < node.attributes.integer("size")) placeOf[index] = 0;
  }
  Ints distinct;
  for (auto& [index, place] : placeOf) {
    place = std::ssize(distinct);
    distinct.push_back(index);
  }
  if (std::ssize(distinct) > node.types[0].size()) fail("{}: the distinct indices exceed their capacity", node.origin);
  distinct.resize(node.types[0].size(), -1);
  Ints places;
  for (const int64_t index : indices.integers()) places.push_back(placeOf.contains(index) ? placeOf[index] : -1);
  return {Tensor::ofInts(node.types[0], distinct), Tensor::ofInts(node.types[1], places)};
}

Tensor random(const Node& node, const Tensors& operands) {
  const Tensor& key = operands[0];
  const RandomStream stream = RandomStream(key.integer(0)).fork(node.attributes.integer("stream"));
  const int64_t first = key.integer(1) * node.attributes.integer("per_example");
  Tensor result(node.types[0]);
  for (int64_t i = 0; i < result.size(); ++i) {
    const int64_t width = operands.size() > 1 ? result.shape().back() : 0;
    result.setReal(i, stream.uniform(first + (width > 0 ? operands[1].integer(i / width) + i % width : i)));
  }
  return result;
}

Tensors callPlugin(const Node& node, const Tensors& operands) {
  // Copies, since a tensor in a mapped file may be unaligned.
  Tensors all;
  for (const Tensor& operand : operands) copyBytes(operand.bytes(), all.emplace_back(operand.type()).data());
  for (const TensorType& type : node.types) all.emplace_back(type);
  std::vector<std::byte*> addresses;
  for (Tensor& tensor : all) addresses.push_back(tensor.data());
  PluginCall(node).run(addresses.data());
  return {all.begin() + std::ssize(operands), all.end()};
}

Tensors evaluateAlone(const Node& collective, const Tensors& operands) {
  if (Collective::of(collective).grouping.size > 1) {
    reject("a value that must be known to compile, such as a shape, depends on other replicas through {}",
           collective.origin.empty() ? nameOf(collective.op) : std::string_view(collective.origin));
  }
  return evaluateCollective(collective, {operands}, 0);
}

}  // namespace

Tensors evaluate(const Node& node, const Tensors& operands) {
  if (isComposite(node.op)) return evaluateComposite(node, operands);
  if (isElementwise(node.op)) return {evaluateElementwise(node, operands)};
  if (isCollective(node.op)) return evaluateAlone(node, operands);
  switch (node.op) {
    case Op::Place:
    case Op::StraightThrough: return {operands[0]};
    case Op::Constant: return {node.attributes.tensor("value")};
    case Op::CheckIndex: return {checkIndices(node, operands[0])};
    case Op::Unique: return unique(node, operands[0]);
    case Op::ReduceSum:
    case Op::ReduceMax:
    case Op::ReduceMin:
    case Op::ReduceProd:
    case Op::ArgMax:
    case Op::ArgSort:
    case Op::CumSum: return {evaluateAlongAxes(node, operands[0])};
    case Op::MatMul: return {evaluateMatMul(node, operands[0], operands[1])};
    case Op::Conv:
    case Op::ConvInputGrad:
    case Op::ConvWeightGrad: return {evaluateConvolution(node, operands)};
    case Op::MaxPool:
    case Op::MaxPoolGrad:
    case Op::SumPool:
    case Op::SumPoolGrad: return evaluatePool(node, operands);
    case Op::Ctc: return evaluateCtc(node, operands);
    case Op::Custom:
    case Op::CustomGrad: return callPlugin(node, operands);
    case Op::Random: return {random(node, operands)};
    default: return {evaluateMovement(node, operands)};
  }
}

Tensor Evaluator::operator()(Value value) {
  // Small calls skip the cost check: shape arithmetic makes many, and a total for each would take quadratic time.
  constexpr double kTrifle = static_cast<double>(kMostFoldedElements) / 2048;
  Cost cost;
  const std::vector<const Node*> missing = missingFor(value, known_);
  for (const Node* node : missing) cost.add(*node);
  if (cost.elements + cost.operations > kTrifle) {
    for (const auto& [node, results] : known_) cost.add(*node);
    cost.check();
  }
  compute(missing, leaves_, known_);
  return known_[&value.node()][value.index()];
}

NamedTensors run(const Graph& graph, const NamedTensors& leaves) {
  const auto valueOf = [&](const Node& leaf) {
    const std::string& name = leaf.attributes.text("name");
    const auto found = leaves.find(name);
    if (found == leaves.end() || found->second.type() != leaf.types[0]) {
      fail("\"{}\" needs a value of type {}", name, toString(leaf.types[0]));
    }
    return found->second;
  };
  Known known;
  NamedTensors results;
  for (const auto& [name, value] : graph.outputs) results[name] = compute(value, valueOf, known);
  for (const auto& [name, value] : graph.updates) results[name] = compute(value, valueOf, known);
  return results;
}

}  // namespace onnxfit::reference
