#pragma once

#include <functional>

#include "ir/graph.h"

namespace onnxfit {

/// Gives each Scan its LoopParts: up to `mostParts` bodies, each put through `lower`. Threads that take a part of the
/// rows through all the turns never have to wait for each other.
Graph lowerLoops(Graph graph, int64_t mostParts, const std::function<Graph(Graph)>& lower);

}  // namespace onnxfit
