#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Expands a quantised weight just before each node that reads it, and for that node alone. So no float copy is held
/// from the start of the step, or from the forward pass to the backward one.
Graph dequantiseLate(const Graph& graph);

}  // namespace onnxfit
