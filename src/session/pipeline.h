// The order of the passes. The verifier runs after each. Set ONNXFIT_DUMP to a folder to get the IR after each, too.
#pragma once

#include "parallel/partition.h"
#include "runtime/backend.h"

namespace onnxfit {

/// Puts an imported graph's weights in their layouts, tidies it, and finds the composites in it. Autodiff comes after
/// this.
Graph optimiseForward(Graph graph, const Backend& backend, const WeightLayouts& layouts = {});

/// Makes the backward pass compute cheap values again instead of keeping them, and perhaps whole segments too.
Graph recompute(Graph graph, bool segments, const Backend& backend);

/// Gives one replica its share of a step, and merges the collectives.
Graph distribute(Graph graph, const PartitionSpec& spec, int64_t bucketBytes, const Backend& backend);

/// Turns a whole step into the kernels that the back end has.
Graph optimiseStep(Graph graph, const Backend& backend);

/// Moves those kernels' large products, and the activations between them, to bfloat16.
Graph lowerPrecision(Graph graph, const Backend& backend);

}  // namespace onnxfit
