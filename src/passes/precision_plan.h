#pragma once

#include <functional>

#include "ir/graph.h"

namespace onnxfit {

/// Which float32 values are written and read as bfloat16 instead. Both lists are by value id, and speak of the values
/// beneath the views.
struct PrecisionPlan {
  /// Its own kernel writes it as bfloat16, and as float32 too if anything still reads that.
  std::vector<bool> isRoundedAtSource;
  /// Everything reads it as bfloat16, and not only the large products.
  std::vector<bool> isNarrow;

  bool readsBFloat16(const Node& node, size_t position) const;
};

PrecisionPlan planPrecision(const Graph& graph, const std::function<bool(const Node&)>& hasKernel);

}  // namespace onnxfit
