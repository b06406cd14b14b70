#pragma once

#include "passes/passes.h"

namespace onnxfit {

/// Which float32 values are written and read as bfloat16 instead. Both lists are by value id, and speak of the values
/// beneath the views.
struct PrecisionPlan {
  /// The value's own kernel writes it as bfloat16, and as float32 too if any reader still needs float32.
  std::vector<bool> isRoundedAtSource;
  /// All the value's readers take it as bfloat16, not only the large products.
  std::vector<bool> isNarrow;

  bool readsBFloat16(const Node& node, size_t position) const;
};

PrecisionPlan planPrecision(const Graph& graph, const NodeTest& hasKernel);

}  // namespace onnxfit
