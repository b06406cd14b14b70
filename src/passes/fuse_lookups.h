// Fusion for kernels that go by indices. Each result replaces nodes only if the back end has a kernel for it.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace onnxfit {

/// Rows that are looked up only to be summed or concatenated are not stored, and neither are the repeated rows that
/// are the gradient of such a sum. Makes BagSum and GatherConcat.
Graph fuseLookups(const Graph& graph, const std::function<bool(const Node&)>& hasKernel);

/// A few rows that are scattered into zeros for one fused group are spread out by that group instead, so that a table's
/// update needs no dense gradient. Makes ScatterFused, and so comes after `fuse`.
Graph fuseScatters(const Graph& graph, const std::function<bool(const Node&)>& hasKernel);

}  // namespace onnxfit
