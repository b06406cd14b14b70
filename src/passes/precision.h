#pragma once

#include <functional>

#include "ir/graph.h"

namespace onnxfit {

/// Gives each large product of two float32 matrices bfloat16 operands, and stores the activations between such products
/// in bfloat16 too. All arithmetic but the products' multiplications stays float32, as do the leaves and the roots.
///
/// It runs after fusion, when every value is one that gets stored. A conversion goes into the kernel that writes or
/// reads the value, as a Cast in the body of a Fused node, if `hasKernel` accepts that node. A product's operand that
/// no kernel can round, such as a weight, gets one Cast of its own for all its uses.
Graph lowerToBFloat16(const Graph& graph, const std::function<bool(const Node&)>& hasKernel);

}  // namespace onnxfit
