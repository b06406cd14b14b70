#include "compile/passes.h"

#include <algorithm>
#include <limits>

#include "ir/rewrite.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "parallel/loop_parts.h"
#include "parallel/merge.h"
#include "passes/passes.h"
#include "plan/passes.h"

namespace onnxfit {
namespace {

struct Pass {
  Phase phase;
  std::string_view name;
  std::function<Graph(Graph&)> run;
  bool applies = true;
};

Graph simplifyForward(const Graph& graph) { return keepWeights(graph, simplify(graph)); }

Graph dropStraightThroughs(Graph& graph) {
  if (std::ranges::count(graph.nodes(), Op::StraightThrough, &Node::op) == 0) return std::move(graph);
  return rewrite(graph,
                 [](const Node& node) { return node.op == Op::StraightThrough ? Values{node.operands[0]} : Values(); });
}

std::vector<Pass> allPasses(const PassContext& c) {
  using enum Phase;
  const Mesh mesh = c.mesh();
  const Distribution* spread = c.distribution;
  // The reference back end skips every pass that only speed depends on.
  const bool optimises = c.backend.wantsOptimisation();
  const bool usesBFloat16 = c.factors == Factors::BFloat16;
  const auto hasKernel = std::bind_front(&Backend::hasKernel, &c.backend);
  const auto canFuse = std::bind_front(&Backend::canFuse, &c.backend);
  const auto wantsRounded = std::bind_front(&Backend::wantsRounded, &c.backend);
  // Without fusion it cannot be told which values a device would store, so only the products' operands are rounded.
  const auto storesRounded = [=](const Node& node) { return optimises && hasKernel(node); };
  const auto differentiate = [&c](Graph& g) {
    c.differentiate(g);
    return std::move(g);
  };
  const auto merge = [=](std::optional<Grouping> only, Graph& g) {
    const bool communicates = mesh.ranks() > 1 || std::ranges::any_of(g.nodes(), isCollective, &Node::op);
    return communicates ? mergeCollectives(g, spread->bucketBytes, only) : std::move(g);
  };
  constexpr int64_t kShortLoop = 4;
  const int64_t mostUnrolled = c.backend.loopParts() > 0 ? kShortLoop : std::numeric_limits<int64_t>::max();
  const auto lowerBody = [&c](Graph body) {
    return runPasses(dropStraightThroughs(body), Lower, Lower,
                     {.backend = c.backend, .factors = c.factors, .isLoopBody = true});
  };
  // clang-format off
#define RUN(call) [=, &c](Graph& g) { static_cast<void>(c); return call; }
  return {
      {Reveal, "unroll-loops", RUN(unrollLoops(std::move(g), mostUnrolled))},
      {Reveal, "look-up-first", lookUpFirst},  // Also for the reference, since it decides which weights are tables.
      {Reveal, "simplify", simplifyForward, optimises || mesh.splitsModel()},
      {Reveal, "recognise", recognise, optimises || mesh.splitsModel()},
      {Rows, "pack-rows", [&c](Graph&) { return c.packRows(); }, c.packRows != nullptr},
      {Split, "split-tensors", RUN(splitTensors(g, spread->layers.splits, mesh, c.position.device)), mesh.devices > 1},

      {Forward, "store", RUN(storeInLayouts(g, c.layouts != nullptr ? *c.layouts : WeightLayouts()))},
      {Forward, "simplify", simplifyForward, optimises},
      {Forward, "mark-stages", RUN(markStages(g, spread->stages)), mesh.stages > 1 && c.homeOf},

      {Backward, "autodiff", differentiate, c.differentiate != nullptr},
      {Backward, "drop-straight-through", dropStraightThroughs},
      {Backward, "recompute-cheap", recomputeCheapValues, c.recomputation >= Recomputation::Cheap},
      {Backward, "recompute-segments", recomputeSegments, c.recomputation == Recomputation::All},

      {Distribute, "mark-optimizer-stages", RUN(markOptimizerStages(g, c.homeOf)), mesh.stages > 1},
      {Distribute, "partition", RUN(partition(g, {c.position.replica, spread->shardGroup, c.placeLeaf, mesh})),
       mesh.replicas > 1},
      {Distribute, "take-stage", RUN(takeStage(g, c.homeOf, mesh, c.position)), mesh.stages > 1},
      {Distribute, "merge-tensor", RUN(merge(mesh.tensorGroups(), g)), mesh.devices > 1},
      {Distribute, "merge", RUN(merge(std::nullopt, g)), spread != nullptr},
      {Distribute, "hand-to-library", handToLibrary, spread != nullptr && spread->usesLibrary},

      {Lower, "mark-rounded", RUN(markRounded(g, wantsRounded)), optimises && usesBFloat16},
      {Lower, "prune-loops", RUN(pruneLoops(std::move(g)))},
      {Lower, "decompose", RUN(decomposeUnless(g, hasKernel))},
      {Lower, "simplify", simplify, optimises},
      {Lower, "fuse-attention", RUN(fuseIntoAttention(g, canFuse)), optimises},
      {Lower, "fuse-lookups", RUN(fuseLookups(g, hasKernel)), optimises},
      {Lower, "sink-reshapes", sinkReshapes, optimises},
      {Lower, "chunk-logits", RUN(chunkLogits(std::move(g), c.backend.chunkLimits())), optimises},
      {Lower, "dequantise-late", dequantiseLate, optimises},
      {Lower, "mark-factors", RUN(markFactors(g, c.factors, c.isLoopBody)), c.factors != Factors::Float32 && c.backend.roundsFactors()},
      {Lower, "fuse", RUN(fuse(g, canFuse)), optimises},
      {Lower, "fuse-scatters", RUN(fuseScatters(g, hasKernel)), optimises},
      {Lower, "fuse-widening", RUN(fuseWidening(g, hasKernel)), optimises},
      {Lower, "precision", RUN(lowerToBFloat16(g, storesRounded)), usesBFloat16},
      {Lower, "fuse-accumulation", fuseAccumulation, c.backend.accumulatesInProducts()},
      {Lower, "lower-loops", RUN(lowerLoops(std::move(g), c.backend.loopParts(), lowerBody)), optimises},
  };
#undef RUN
  // clang-format on
}

}  // namespace

Graph runPasses(Graph graph, Phase first, Phase last, const PassContext& context) {
  for (const Pass& pass : allPasses(context)) {
    if (!pass.applies || pass.phase < first || pass.phase > last) continue;
    graph = withoutDeadNodes(pass.run(graph));
    verify(graph);
    dump(graph, pass.name);
  }
  return graph;
}

}  // namespace onnxfit
