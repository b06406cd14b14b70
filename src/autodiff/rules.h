#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// What flows back to one operand of `node`, given the gradients of its results. A null value stands for zero.
/// Work that several operands share is built once, because the graph merges equal nodes.
Value operandGradient(const Node& node, size_t position, const Values& dResults);

}  // namespace onnxfit
