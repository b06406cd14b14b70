#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Joins collectives into buckets of up to `bucketBytes`, and gives each bucket its {turn}.
///
/// Collectives may share a bucket if they agree in kind, dtype, grouping and reduction, and are followed by equally
/// long chains of other collectives. Then none depends on another, and no two buckets on each other. They fill buckets
/// in the order in which they are {due}, which is also the buckets' order as far as their dependencies allow. None of
/// this looks at anything that differs between replicas.
Graph mergeCollectives(const Graph& graph, int64_t bucketBytes);

}  // namespace onnxfit
