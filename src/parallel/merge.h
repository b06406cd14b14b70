#pragma once

#include <optional>

#include "ir/collective.h"

namespace onnxfit {

/// Joins collectives into buckets of up to `bucketBytes`, and gives each bucket its {turn}.
///
/// Collectives may share a bucket if they agree in kind, dtype, grouping and reduction, and are followed by equally
/// long chains of other collectives. Then none depends on another, and no two buckets on each other. They fill buckets
/// in the order in which they are {due}, which is also the buckets' order as far as their dependencies allow. None of
/// this looks at anything that differs between replicas. The one that is the {gate} of all updates goes with the first
/// bucket of gradients, or just ahead of it.
///
/// Collectives that have a turn already stay apart, and in that order. With `only`, the pass ignores collectives of
/// other groupings, and merges nothing but scalars. A split model's tensor groups are merged first in that way, because
/// their other tensors' sizes differ between ranks that must agree on the order.
Graph mergeCollectives(const Graph& graph, int64_t bucketBytes, const std::optional<Grouping>& only = {});

/// Gives {library} to each collective that MPI and NCCL have.
Graph handToLibrary(const Graph& graph);

}  // namespace onnxfit
