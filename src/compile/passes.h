// The one list of passes, which is in passes.cc. The verifier runs after each, and ONNXFIT_DUMP gets the IR.
#pragma once

#include "compile/distribution.h"
#include "ir/factors.h"
#include "layout/weight_layout.h"
#include "parallel/partition.h"
#include "parallel/take_stage.h"
#include "runtime/backend.h"

namespace onnxfit {

/// The parts of the list, in order.
enum class Phase {
  Reveal,      ///< Tidies the graph and finds its composites. A split model needs those on any back end.
  Rows,        ///< Leaves out the rows that do not count.
  Split,       ///< Gives one device its part of each layer.
  Forward,     ///< Puts the weights in their layouts, and marks the stages.
  Backward,    ///< Adds the gradients and the optimizer.
  Distribute,  ///< Gives one rank its replica's share and its pipeline stage, and merges the collectives.
  Lower,       ///< Turns the graph into the back end's kernels.
};

/// In the order of `--recompute`'s choices.
enum class Recomputation { None, Cheap, All };

/// What the passes go by. A pass is left out if what it needs is absent.
struct PassContext {
  const Backend& backend;
  const Distribution* distribution = nullptr;
  Mesh::Position position;
  const WeightLayouts* layouts = nullptr;
  std::function<Graph()> packRows;            ///< From the analysis of the revealed graph.
  std::function<void(Graph&)> differentiate;  ///< Or whatever else completes a forward graph.
  Recomputation recomputation = Recomputation::None;
  PlaceLeaf placeLeaf;
  HomeOf homeOf;
  Factors factors = Factors::Float32;
  bool isLoopBody = false;

  Mesh mesh() const { return distribution != nullptr ? distribution->mesh : Mesh(); }
};

Graph runPasses(Graph graph, Phase first, Phase last, const PassContext& context);

}  // namespace onnxfit
