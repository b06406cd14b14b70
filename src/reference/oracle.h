// The scalar oracle: every primitive, written as plainly as possible. It computes in double or int64 and rounds once,
// when it stores a result. It folds constants, and every kernel and pass is tested against it.
#pragma once

#include <functional>
#include <optional>

#include "ir/graph.h"

namespace onnxfit::reference {

using Tensors = std::vector<Tensor>;

/// The results of one node that is not an Input or a State. A collective must have groups of one member.
Tensors evaluate(const Node& node, const Tensors& operands);

/// Computes values of a graph on demand, and remembers them. The graph may grow in the meantime.
class Evaluator {
 public:
  /// `leaves` gives the value of an Input or State node.
  explicit Evaluator(std::function<Tensor(const Node&)> leaves) : leaves_(std::move(leaves)) {}

  Tensor operator()(Value value);

 private:
  std::function<Tensor(const Node&)> leaves_;
  std::unordered_map<const Node*, Tensors> known_;
};

/// Runs a graph on its Inputs and States, given by name. Returns its outputs and updates, by name.
NamedTensors run(const Graph& graph, const NamedTensors& leaves);

}  // namespace onnxfit::reference
