#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// What flows back to each of a Scan's operands that is `wanted`: a Scan of the body's gradient, in the other
/// direction.
Values scanGradients(const Node& node, const Values& dResults, const std::vector<bool>& wanted);

}  // namespace onnxfit
