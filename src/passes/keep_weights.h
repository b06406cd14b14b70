#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Gives a zero gradient to each weight that reaches the loss (the first output) in `original` but not in `simplified`,
/// as behind an empty product. Such a weight would otherwise have no gradient, and would stop decaying.
Graph keepWeights(const Graph& original, Graph simplified);

}  // namespace onnxfit
