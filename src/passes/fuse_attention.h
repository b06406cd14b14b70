#pragma once

#include <functional>

#include "ir/graph.h"

namespace onnxfit {

/// Lets attention compute its own masks instead of reading stored ones. The elementwise nodes and random numbers behind
/// the masks become its {body}, and keys and values lose the repetition that grouped queries gave them. This pass runs
/// after autodiff and partitioning, which therefore see plain operands.
Graph fuseIntoAttention(const Graph& graph, const std::function<bool(const Node&)>& canFuse);

}  // namespace onnxfit
