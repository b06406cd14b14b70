#include "ir/graph.h"

#include <algorithm>
#include <utility>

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

const Node& Graph::add(Op op, Values operands, const Attributes& attributes, const Types& declared) {
  for (Value operand : operands) {
    if (!operand || &operand.graph() != this) fail("{}: an operand is missing or of another graph", nameOf(op));
  }
  const Types types = inferTypes(op, operands, attributes, declared);
  return insert(op, std::move(operands), attributes, types);
}

const Node& Graph::addLike(const Node& model, Values operands) {
  origin_ = model.origin;
  const auto isAlike = [&](Value own, Value theirs) {
    return own && &own.graph() == this && own.type() == theirs.type();
  };
  // Most nodes are copied by every pass, and their shape rules are checked by the verifier.
  if (std::ranges::equal(operands, model.operands, isAlike))
    return insert(model.op, std::move(operands), model.attributes, model.types);
  return add(model.op, std::move(operands), model.attributes, model.types);
}

const Node& Graph::insert(Op op, Values operands, const Attributes& attributes, const Types& types) {
  size_t hash = mixBits(attributes.hash() + static_cast<size_t>(op));
  for (Value operand : operands) hash = mixBits(hash + operand.node().hash + operand.index());
  for (const int64_t size : types.at(0).shape) hash = mixBits(hash + size);
  if (2 * order_.size() >= byHash_.size()) rehash();
  size_t slot = hash % byHash_.size();
  for (; byHash_[slot] != nullptr; slot = (slot + 1) % byHash_.size()) {
    const Node& twin = *byHash_[slot];
    if (twin.hash == hash && twin.op == op && twin.operands == operands && twin.types == types &&
        twin.attributes == attributes)
      return twin;
  }
  const Node& node = *storage_.emplace_back(new Node{this, static_cast<int>(order_.size()), valueCount_, op,
                                                     std::move(operands), attributes, types, origin_, hash});
  valueCount_ += static_cast<int>(node.types.size());
  return *(byHash_[slot] = order_.emplace_back(&node));
}

void Graph::rehash() {
  byHash_.assign(4 * order_.size() + 16, nullptr);
  for (const Node* node : order_) {
    size_t slot = node->hash % byHash_.size();
    while (byHash_[slot] != nullptr) slot = (slot + 1) % byHash_.size();
    byHash_[slot] = node;
  }
}

std::vector<bool> Graph::findLiveNodes() const {
  Values needed = roots();
  for (const Node* node : order_) {
    if (isCollective(node->op) && node->attributes.has("turn")) needed.push_back(node->result());
  }
  return findAncestors(*this, needed);
}

void Graph::dropDeadNodes() {
  const std::vector<bool> isLive = findLiveNodes();
  std::erase_if(storage_, [&](const auto& node) { return !isLive[node->id]; });
  order_.clear();
  valueCount_ = 0;
  for (const auto& node : storage_) {
    node->id = static_cast<int>(order_.size());
    node->firstValueId = std::exchange(valueCount_, valueCount_ + static_cast<int>(node->types.size()));
    order_.push_back(node.get());
  }
  byHash_.clear();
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
