#pragma once

#include <functional>

#include "ir/graph.h"

namespace onnxfit {

/// Groups elementwise nodes of one shape into Fused nodes, each of which makes one pass over memory. A group may also
/// either start with one convolution or matmul of two matrices, whose operands are then its first two, or end in sums
/// over one set of axes. `canFuse` says which nodes of those kinds the back end accepts in a group.
Graph fuse(const Graph& graph, const std::function<bool(const Node&)>& canFuse);

}  // namespace onnxfit
