#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Folds constants, drops arithmetic that changes nothing, and computes on broadcast operands before they are
/// stretched. States and Inputs are never folded.
Graph simplify(const Graph& graph);

}  // namespace onnxfit
