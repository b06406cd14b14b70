// The order of the passes. The verifier runs after each. Set ONNXFIT_DUMP to a folder to get the IR after each, too.
#pragma once

#include "parallel/partition.h"
#include "parallel/take_stage.h"
#include "runtime/backend.h"
#include "session/distribution.h"

namespace onnxfit {

/// Tidies an imported graph and finds its composites, on any back end: a model is divided by what these show.
Graph revealStructure(Graph graph, const Backend& backend);

/// Gives one device its part of each layer of an imported graph.
Graph splitLayers(Graph graph, const Distribution& distribution, const Backend& backend);

/// Puts an imported graph's weights in their layouts, tidies it, and finds the composites in it. Autodiff comes after
/// this.
Graph optimiseForward(Graph graph, const Backend& backend, const WeightLayouts& layouts = {});

/// Removes the nodes that only guided autodiff.
Graph dropStraightThroughs(Graph graph, const Backend& backend);

/// Makes the backward pass compute cheap values again instead of keeping them, and perhaps whole segments too.
Graph recompute(Graph graph, bool segments, const Backend& backend);

/// Gives one rank its replica's share and its stage of a step, and merges the collectives.
Graph distribute(Graph graph, const Distribution& distribution, const PlaceLeaf& placeLeaf, const HomeOf& homeOf,
                 const Backend& backend);

/// For `--precision bf16`: marks the convolutions and attention nodes that the back end would round.
Graph allowRounding(Graph graph, const Backend& backend);

/// Turns a whole step into the kernels that the back end has.
Graph optimiseStep(Graph graph, const Backend& backend);

/// Moves those kernels' large products, and the activations between them, to bfloat16.
Graph lowerPrecision(Graph graph, const Backend& backend);

}  // namespace onnxfit
