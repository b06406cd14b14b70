// The passes that trade arithmetic for memory. Recomputation is gradient checkpointing: the backward pass computes
// forward values again, instead of keeping them. The forward pass is what the graph's first root needs. Random numbers
// come from counters, so they are the same the second time.
#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Recomputes the norms and the elementwise values that follow in a few steps from what is kept anyway.
Graph recomputeCheapValues(const Graph& graph);

/// Cuts the forward pass where little crosses, into the segments that need the least memory. Only what crosses a cut is
/// kept, and each segment but the last runs again just before its backward pass.
Graph recomputeSegments(const Graph& graph);

struct ChunkLimits {
  /// Each chunk reads the whole projection again, so fewer rows than this would slow the matmuls down.
  int64_t rows = 512;
  int64_t smallestLogitsBytes = 16 << 20;
};

/// Takes a cross-entropy's rows a chunk at a time, from the projection that makes the logits through to the gradients
/// of that projection's operands, so that the logits never exist whole. It leaves alone logits that anything else
/// needs.
Graph chunkLogits(Graph graph, const ChunkLimits& limits = {});

/// By node id: whether it is made of weights alone, of which some are quantised or 16 bits wide.
std::vector<bool> findNarrowWeights(const Graph& graph);

/// Expands such a weight just before each node that reads it, and for that node alone. So no float copy is held
/// from the start of the step, or from the forward pass to the backward one.
Graph dequantiseLate(const Graph& graph);

}  // namespace onnxfit
