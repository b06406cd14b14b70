#pragma once

#include "ir/graph.h"
#include "reference/oracle.h"

namespace onnxfit {

/// Follows the positions along one axis of some Inputs, such as their examples or their tokens, through a graph. For
/// each element of a value, it finds the latest position that the element depends on.
///
/// Axis rules cannot tell this: a causal mask is a matter of values, and an unrolled loop slices the axis away. It is
/// still cheap, since an axis on which all elements are alike is kept at size 1.
class Reach {
 public:
  enum class Question {
    Latest,
    Earliest,  ///< The same, with the positions counted from the end.
    /// Where positions are mixed, only the earliest survives. So the result varies along an axis only if that axis
    /// runs over the positions themselves.
    Aligned,
  };

  /// `sources` gives the axis of each Input. With the values of the masks, it also finds what those hide.
  Reach(const Graph& graph, const std::map<std::string, int64_t>& sources, Question question,
        const std::optional<NamedTensors>& masks = {});

  /// Floats that broadcast to the value's shape. -1 stands for no position.
  Tensor of(Value value);
  /// False if an operation was taken to mix more than it may.
  bool isExact() const { return isExact_; }

 private:
  /// For a loop's body, given what its Inputs reach, by position.
  Reach(const Graph& body, const std::vector<Tensor>& inputs, Question question);

  void visit(const Node& node);
  void followLoop(const Node& node);
  Value at(Value value, bool isNegated = false);
  Value store(const Tensor& positions);
  Value mix(Value positions, const Ints& axes) const;
  Value mixAll(const Node& node, const Values& operands, const Ints& keptAxes);
  std::optional<Tensor> knownValue(Value value);

  Value follow(const Node& node);
  Value elementwise(const Node& node, const Values& operands);
  Value product(Value a, Value b);
  Value softmax(Value scores) const;
  Value attention(const Values& operands);
  Value lookup(const Node& node, const Values& operands);
  Value window(const Node& node, const Values& operands);

  Question question_;
  bool seesValues_;
  bool isExact_ = true;
  Graph scratch_;  // In which the positions are computed. Equal layers then share their work.
  reference::Evaluator positions_{{}};
  reference::Evaluator values_;
  Values reach_;                  // By node. Null if there is nothing to say of it.
  std::map<int, Value> ofLoops_;  // By value.
  std::vector<bool> isKnown_;
};

}  // namespace onnxfit
