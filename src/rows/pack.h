#pragma once

#include "rows/layout.h"

namespace onnxfit {

/// The forward graph, computing only the layout's rows. A packed value keeps its axes, but has one sequence for each
/// group, with the list's rows as its positions. So a node runs on it unchanged, and the later passes and the
/// partitioner see an ordinary graph. The borders are lookups, whose gradients sum over the rows that are shared.
/// The replicas divide `examples` among them.
Graph packRows(const RowDemand& demand, const RowLayout& layout, int64_t examples);

}  // namespace onnxfit
