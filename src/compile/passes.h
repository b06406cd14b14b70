// The one list of passes, which is in passes.cc. The verifier runs after each, and ONNXFIT_DUMP gets the IR.
#pragma once

#include "compile/distribution.h"
#include "layout/weight_layout.h"
#include "parallel/partition.h"
#include "parallel/take_stage.h"
#include "runtime/backend.h"

namespace onnxfit {

/// The parts of the list, in order.
enum class Phase {
  Reveal,      ///< Finds the composites by which a model is divided, on any back end.
  Split,       ///< Gives one device its part of each layer.
  Forward,     ///< Puts the weights in their layouts, tidies the graph and finds its composites.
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
  std::function<void(Graph&)> differentiate;  ///< Or whatever else completes a forward graph.
  Recomputation recomputation = Recomputation::None;
  PlaceLeaf placeLeaf;
  HomeOf homeOf;
  bool usesBFloat16 = false;

  Mesh mesh() const { return distribution != nullptr ? distribution->mesh : Mesh(); }
};

/// Where an imported graph starts.
inline Phase firstPhaseOn(const Mesh& mesh) { return mesh.devices > 1 ? Phase::Reveal : Phase::Forward; }

Graph runPasses(Graph graph, Phase first, Phase last, const PassContext& context);

}  // namespace onnxfit
