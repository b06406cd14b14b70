// A node and the conversions between bfloat16 and float32 at its edges, as one Fused node.
#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Whether the node is a product worth doing in bfloat16, alone or at the start of a Fused body. Its first two operands
/// are then the factors.
bool isLargeProduct(const Node& node);

struct WantedResult {
  size_t index;  ///< Among the node's own results.
  DType dtype;
};

/// A Fused node that does the work of `node`, which may be Fused already, on operands of which some have become
/// bfloat16. Its body widens those operands to float32, except for a large matmul's factors.
const Node& withCasts(const Node& node, const Values& operands, const std::vector<WantedResult>& results);

}  // namespace onnxfit
