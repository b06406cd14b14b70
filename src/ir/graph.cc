#include "ir/graph.h"

#include "base/error.h"
#include "base/random.h"
#include "ir/shape_rules.h"

namespace onnxfit {

int64_t Value::dim(int64_t axis) const {
  if (axis < -rank() || axis >= rank()) reject("a tensor of shape {} has no axis {}", toString(shape()), axis);
  return shape()[axis < 0 ? axis + rank() : axis];
}

Values Node::results() const {
  Values values;
  for (size_t i = 0; i < types.size(); ++i) values.push_back(result(i));
  return values;
}

Graph::Graph() = default;
Graph::~Graph() = default;
Graph::Graph(Graph&& other) noexcept { *this = std::move(other); }

Graph& Graph::operator=(Graph&& other) noexcept {
  outputs = std::move(other.outputs);
  updates = std::move(other.updates);
  storage_ = std::move(other.storage_);
  order_ = std::move(other.order_);
  byHash_ = std::move(other.byHash_);
  origin_ = std::move(other.origin_);
  valueCount_ = other.valueCount_;
  for (const auto& node : storage_) node->graph = this;
  return *this;
}

const Node& Graph::add(Op op, Values operands, Attributes attributes, const Types& declared) {
  size_t hash = mixBits(attributes.hash() + static_cast<size_t>(op));
  for (Value operand : operands) {
    if (!operand || &operand.graph() != this) fail("{}: an operand is missing or of another graph", nameOf(op));
    hash = mixBits(hash + operand.id());
  }
  Types types = inferTypes(op, operands, attributes, declared);
  for (auto [entry, end] = byHash_.equal_range(hash); entry != end; ++entry) {
    const Node& twin = *entry->second;
    if (twin.op == op && twin.operands == operands && twin.types == types && twin.attributes == attributes) return twin;
  }
  const Node& node =
      *storage_.emplace_back(new Node{this, static_cast<int>(order_.size()), valueCount_, op, std::move(operands),
                                      std::move(attributes), std::move(types), origin_});
  valueCount_ += static_cast<int>(node.types.size());
  order_.push_back(&node);
  byHash_.emplace(hash, &node);
  return node;
}

const Node& Graph::addLike(const Node& model, Values operands) {
  setOrigin(model.origin);
  return add(model.op, std::move(operands), model.attributes, model.types);
}

Values Graph::roots() const {
  Values values;
  for (const NamedValue& output : outputs) values.push_back(output.value);
  for (const NamedValue& update : updates) values.push_back(update.value);
  return values;
}

std::vector<std::vector<const Node*>> findUsers(const Graph& graph) {
  std::vector<std::vector<const Node*>> users(graph.valueCount());
  for (const Node* node : graph.nodes()) {
    for (Value operand : node->operands) users[operand.id()].push_back(node);
  }
  for (Value root : graph.roots()) users[root.id()].push_back(nullptr);
  return users;
}

std::vector<bool> findAncestors(const Graph& graph, const Values& roots) {
  std::vector<bool> needed(graph.nodes().size());
  for (Value root : roots) needed[root.node().id] = true;
  for (int64_t id = std::ssize(needed) - 1; id >= 0; --id) {
    if (!needed[id]) continue;
    for (Value operand : graph.nodes()[id]->operands) needed[operand.node().id] = true;
  }
  return needed;
}

}  // namespace onnxfit
