// Gradient checkpointing: the backward pass computes forward values again, instead of keeping them. The forward pass is
// what the graph's first root needs. Random numbers come from counters, so they are the same the second time.
#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Recomputes the norms and the elementwise values that follow in a few steps from what is kept anyway.
Graph recomputeCheapValues(const Graph& graph);

/// Cuts the forward pass where little crosses, into the segments that need the least memory. Only what crosses a cut is
/// kept, and each segment but the last runs again just before its backward pass.
Graph recomputeSegments(const Graph& graph);

}  // namespace onnxfit
