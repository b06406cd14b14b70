#pragma once

#include <functional>

#include "ir/graph.h"

namespace onnxfit {

/// Replaces each composite for which `hasKernel` is false with its decomposition.
Graph decomposeUnless(const Graph& graph, const std::function<bool(const Node&)>& hasKernel);

}  // namespace onnxfit
