#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Gives a gradient of zero to each weight that led to the loss of `original`, the first output, but has been cut off
/// in `simplified`: behind a product over nothing, say. Otherwise it would have none, and would stop decaying.
Graph keepWeights(const Graph& original, Graph simplified);

}  // namespace onnxfit
