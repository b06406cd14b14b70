#pragma once

#include <functional>

#include "ir/graph.h"

namespace onnxfit {

/// Gives the attribute {rounded} to the convolutions and attention nodes that `wantsRounded` accepts. It allows the
/// back end to round their factors and results to bfloat16, and the precision pass counts such a convolution as a large
/// product. This comes before decomposition, because a back end may have an attention kernel in bfloat16 alone.
Graph markRounded(const Graph& graph, const std::function<bool(const Node&)>& wantsRounded);

inline bool isRounded(const Node& node) { return node.attributes.has("rounded"); }

constexpr bool isConvolution(Op op) { return op >= Op::Conv && op <= Op::ConvWeightGrad; }

}  // namespace onnxfit
