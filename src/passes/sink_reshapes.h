#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Matmuls and norms work on matrices, which the model reshapes to [batch, tokens, features] and back. This moves the
/// elementwise work between them onto the matrices, so that the reshapes cancel and cannot block fusion.
Graph sinkReshapes(const Graph& graph);

}  // namespace onnxfit
