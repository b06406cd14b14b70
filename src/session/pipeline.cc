#include "session/pipeline.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "base/error.h"
#include "base/file.h"
#include "ir/rewrite.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "parallel/merge.h"
#include "passes/decompose.h"
#include "passes/fuse.h"
#include "passes/fuse_attention.h"
#include "passes/fuse_lookups.h"
#include "passes/hoist_slices.h"
#include "passes/keep_weights.h"
#include "passes/mark_rounded.h"
#include "passes/precision.h"
#include "passes/recognise.h"
#include "passes/simplify.h"
#include "passes/sink_reshapes.h"
#include "plan/chunk_logits.h"
#include "plan/dequantise_late.h"
#include "plan/recompute.h"

namespace onnxfit {
namespace {

struct Pass {
  std::string_view name;
  std::function<Graph(const Graph&)> run;
  bool isOptional = true;
  bool isNeeded = true;
};

constexpr bool kRequired = false;

void dump(const Graph& graph, std::string_view pass) {
  static std::atomic<int> count = 0;
  const char* folder = std::getenv("ONNXFIT_DUMP");
  if (folder == nullptr) return;
  AtomicFile file(fmt::format("{}/{:03}-{}.ir", folder, count++, pass));
  file.write(asBytes(toText(graph)));
  file.commit();
}

Graph runPasses(Graph graph, const Backend& backend, std::initializer_list<Pass> passes) {
  for (const Pass& pass : passes) {
    if (!pass.isNeeded || (pass.isOptional && !backend.wantsOptimisation())) continue;
    graph = pass.run(graph);
    verify(graph);
    dump(graph, pass.name);
  }
  return graph;
}

Graph simplifyForward(const Graph& graph) { return keepWeights(graph, simplify(graph)); }

}  // namespace

Graph revealStructure(Graph graph, const Backend& backend) {
  return runPasses(std::move(graph), backend,
                   {{"simplify", simplifyForward, kRequired}, {"recognise", recognise, kRequired}});
}

Graph splitLayers(Graph graph, const Distribution& distribution, const Backend& backend) {
  if (distribution.mesh.devices == 1) return graph;
  const auto split = [&](const Graph& whole) {
    return splitTensors(whole, distribution.layers.splits, distribution.mesh, distribution.position().device);
  };
  return runPasses(revealStructure(std::move(graph), backend), backend, {{"split-tensors", split, kRequired}});
}

Graph optimiseForward(Graph graph, const Backend& backend, const WeightLayouts& layouts) {
  return runPasses(std::move(graph), backend,
                   {
                       {"import", withoutDeadNodes, kRequired},
                       {"store", [&](const Graph& imported) { return storeInLayouts(imported, layouts); }, kRequired},
                       {"simplify", simplifyForward},
                       {"recognise", recognise},
                       {"hoist-slices", hoistSlices},
                   });
}

Graph dropStraightThroughs(Graph graph, const Backend& backend) {
  const bool hasStraightThroughs = std::ranges::count(graph.nodes(), Op::StraightThrough, &Node::op) > 0;
  const auto drop = [](const Graph& step) {
    return rewrite(
        step, [](const Node& node) { return node.op == Op::StraightThrough ? Values{node.operands[0]} : Values(); });
  };
  return runPasses(std::move(graph), backend, {{"drop-straight-through", drop, kRequired, hasStraightThroughs}});
}

Graph recompute(Graph graph, bool segments, const Backend& backend) {
  graph = runPasses(std::move(graph), backend, {{"recompute-cheap", recomputeCheapValues, kRequired}});
  if (segments) graph = runPasses(std::move(graph), backend, {{"recompute-segments", recomputeSegments, kRequired}});
  return graph;
}

Graph distribute(Graph graph, const Distribution& distribution, const PlaceLeaf& placeLeaf, const HomeOf& homeOf,
                 const Backend& backend) {
  const Mesh& mesh = distribution.mesh;
  if (mesh.ranks() == 1 && std::ranges::none_of(graph.nodes(), isCollective, &Node::op)) return graph;
  const Mesh::Position position = distribution.position();
  const auto mark = [&](const Graph& step) { return markOptimizerStages(step, homeOf); };
  const auto share = [&](const Graph& step) {
    return partition(step, {position.replica, distribution.shardGroup, placeLeaf, mesh});
  };
  const auto stage = [&](const Graph& step) { return takeStage(step, homeOf, mesh, position); };
  const auto merging = [&](std::optional<Grouping> only) {
    return [&, only](const Graph& step) { return mergeCollectives(step, distribution.bucketBytes, only); };
  };
  return runPasses(std::move(graph), backend,
                   {
                       {"mark-stages", mark, kRequired, mesh.stages > 1},
                       {"partition", share, kRequired, mesh.replicas > 1},
                       {"take-stage", stage, kRequired, mesh.stages > 1},
                       {"merge-tensor", merging(mesh.tensorGroups()), kRequired, mesh.devices > 1},
                       {"merge", merging(std::nullopt), kRequired},
                   });
}

Graph allowRounding(Graph graph, const Backend& backend) {
  const auto wantsRounded = std::bind_front(&Backend::wantsRounded, &backend);
  const auto mark = [&](const Graph& step) { return markRounded(step, wantsRounded); };
  return runPasses(std::move(graph), backend, {{"mark-rounded", mark}});
}

Graph optimiseStep(Graph graph, const Backend& backend) {
  const auto hasKernel = std::bind_front(&Backend::hasKernel, &backend);
  const auto canFuse = std::bind_front(&Backend::canFuse, &backend);
  return runPasses(std::move(graph), backend,
                   {
                       {"decompose", [&](const Graph& step) { return decomposeUnless(step, hasKernel); }, kRequired},
                       {"simplify", simplify},
                       {"fuse-attention", [&](const Graph& step) { return fuseIntoAttention(step, canFuse); }},
                       {"fuse-lookups", [&](const Graph& step) { return fuseLookups(step, hasKernel); }},
                       {"sink-reshapes", sinkReshapes},
                       {"chunk-logits", [](const Graph& step) { return chunkLogits(step); }},
                       {"dequantise-late", dequantiseLate},
                       {"fuse", [&](const Graph& step) { return fuse(step, canFuse); }},
                       {"fuse-scatters", [&](const Graph& step) { return fuseScatters(step, hasKernel); }},
                   });
}

Graph lowerPrecision(Graph graph, const Backend& backend) {
  // Without fusion it cannot be told which values a device would store, so only the products' operands are rounded.
  const auto hasKernel = [&](const Node& node) { return backend.wantsOptimisation() && backend.hasKernel(node); };
  return runPasses(std::move(graph), backend,
                   {{"precision", [&](const Graph& step) { return lowerToBFloat16(step, hasKernel); }, kRequired}});
}

}  // namespace onnxfit
