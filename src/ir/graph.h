#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/attributes.h"
#include "ir/op.h"

namespace onnxfit {

struct Node;

/// One result of a node: a cheap handle, valid as long as the graph is.
class Value {
 public:
  Value() = default;
  Value(const Node* node, int index) : node_(node), index_(index) {}

  explicit operator bool() const { return node_ != nullptr; }
  bool operator==(const Value&) const = default;

  const Node& node() const { return *node_; }
  int index() const { return index_; }
  /// Dense within the graph, for use as an index.
  int id() const;
  Graph& graph() const;
  Op op() const;
  Value operand(size_t position) const;

  const TensorType& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int64_t rank() const { return type().rank(); }
  int64_t size() const { return type().size(); }
  /// The size of an axis; negative ones count from the end.
  int64_t dim(int64_t axis) const;

 private:
  const Node* node_ = nullptr;
  int index_ = 0;
};

using Values = std::vector<Value>;
using Types = std::vector<TensorType>;

struct Node {
  Graph* graph;
  int id;  ///< Its position in the graph.
  int firstValueId;
  Op op;
  Values operands;
  Attributes attributes;
  Types types;
  std::string origin;  ///< The ONNX node that it came from, for errors and profiles.
  size_t hash;         ///< Of all but its place and its origin.

  Value result(size_t index = 0) const { return {this, static_cast<int>(index)}; }
  Values results() const;
};

inline int Value::id() const { return node_->firstValueId + index_; }
inline Graph& Value::graph() const { return *node_->graph; }
inline Op Value::op() const { return node_->op; }
inline Value Value::operand(size_t position) const { return node_->operands.at(position); }
inline const TensorType& Value::type() const { return node_->types[index_]; }

struct NamedValue {
  std::string name;
  Value value;
};

/// A pure dataflow program with static shapes. Nodes never change once added, and stand in an order that can run.
/// A run computes `outputs`, and then each State named in `updates` takes its new value.
class Graph {
 public:
  Graph();
  Graph(Graph&& other) noexcept;
  Graph& operator=(Graph&& other) noexcept;
  ~Graph();

  /// Checks the operands against the primitive's shape rule. An equal node that already exists is returned instead.
  const Node& add(Op op, Values operands, const Attributes& attributes = {}, const Types& declared = {});
  /// A node like `model`, which may be of another graph, on other operands of the same types.
  const Node& addLike(const Node& model, Values operands);

  /// Removes the nodes that no root needs, and numbers the rest anew. A collective with a {turn} stays, since other
  /// replicas may need it.
  void dropDeadNodes();
  /// For each node's id, whether that would keep it.
  std::vector<bool> findLiveNodes() const;

  /// Sets the origin of the nodes added from now on.
  void setOrigin(std::string origin) { origin_ = std::move(origin); }

  const std::vector<const Node*>& nodes() const { return order_; }
  int valueCount() const { return valueCount_; }
  /// The values of all outputs and updates.
  Values roots() const;

  std::vector<NamedValue> outputs;
  std::vector<NamedValue> updates;

 private:
  const Node& insert(Op op, Values operands, const Attributes& attributes, const Types& types);
  void rehash();

  std::vector<std::unique_ptr<Node>> storage_;
  std::vector<const Node*> order_;
  std::vector<const Node*> byHash_;  // Open addressing, at most half full.
  std::string origin_;
  int valueCount_ = 0;
};

/// For each value's id, the nodes that read it, once per operand, in order. A null entry stands for a root.
std::vector<std::vector<const Node*>> findUsers(const Graph& graph);

/// For each node's id, whether any of `roots` depends on it.
std::vector<bool> findAncestors(const Graph& graph, const Values& roots);

}  // namespace onnxfit
