#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Moves a slice ahead of the matmuls, norms and elementwise nodes that nothing else reads, so that they compute only
/// the rows that it keeps. A classifier that reads one token thus spares most of its last layer.
Graph hoistSlices(const Graph& graph);

}  // namespace onnxfit
