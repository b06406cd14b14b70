#pragma once

#include <functional>

#include "ir/graph.h"

namespace onnxfit {

/// Lets attention compute for itself what would be stored only for it to read. The elementwise nodes and random numbers
/// behind its masks become its {body}, and keys and values lose the repetition that grouped queries gave them.
/// This follows autodiff and partitioning, which therefore see plain operands.
Graph fuseIntoAttention(const Graph& graph, const std::function<bool(const Node&)>& canFuse);

}  // namespace onnxfit
