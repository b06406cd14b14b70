#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Finds layer norm, GELU and attention where an exporter has spelt them out, and puts composites in their place.
/// Runs on a simplified graph before autodiff, since their backward graphs are much harder to match.
Graph recognise(const Graph& graph);

}  // namespace onnxfit
