#pragma once

#include "ir/graph.h"

namespace onnxfit {

struct ChunkLimits {
  /// Each chunk reads the whole projection again, so fewer rows than this would slow the matmuls down.
  int64_t rows = 512;
  int64_t smallestLogitsBytes = 16 << 20;
};

/// Takes a cross-entropy's rows a chunk at a time, from the projection that makes the logits through to the gradients
/// of that projection's operands, so that the logits never exist whole. It leaves alone logits that anything else
/// needs.
Graph chunkLogits(const Graph& graph, const ChunkLimits& limits = {});

}  // namespace onnxfit
