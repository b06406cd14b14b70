#pragma once

#include <functional>

#include "ir/graph.h"

namespace onnxfit {

/// Groups elementwise nodes of one shape into Fused nodes, each of which makes one pass over memory. A group may also
/// either start with one matmul of two matrices, which are then its first two operands, or end in sums over one set of
/// axes. `canFuse` says which nodes of those three kinds the back end accepts in a group.
Graph fuse(const Graph& graph, const std::function<bool(const Node&)>& canFuse);

}  // namespace onnxfit
