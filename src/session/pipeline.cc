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
    if (pass.isOptional && !backend.wantsOptimisation()) continue;
    graph = pass.run(graph);
    verify(graph);
    dump(graph, pass.name);
  }
  return graph;
}

}  // namespace

Graph optimiseForward(Graph graph, const Backend& backend, const WeightLayouts& layouts) {
  return runPasses(std::move(graph), backend,
                   {
                       {"import", withoutDeadNodes, kRequired},
                       {"store", [&](const Graph& imported) { return storeInLayouts(imported, layouts); }, kRequired},
                       {"simplify", simplify},
                       {"recognise", recognise},
                   });
}

Graph recompute(Graph graph, bool segments, const Backend& backend) {
  graph = runPasses(std::move(graph), backend, {{"recompute-cheap", recomputeCheapValues, kRequired}});
  if (segments) graph = runPasses(std::move(graph), backend, {{"recompute-segments", recomputeSegments, kRequired}});
  return graph;
}

Graph distribute(Graph graph, const PartitionSpec& spec, int64_t bucketBytes, const Backend& backend) {
  if (spec.shardGroup.replicas == 1 && std::ranges::none_of(graph.nodes(), isCollective, &Node::op)) return graph;
  return runPasses(std::move(graph), backend,
                   {
                       {"partition", [&](const Graph& step) { return partition(step, spec); }, kRequired},
                       {"merge", [&](const Graph& step) { return mergeCollectives(step, bucketBytes); }, kRequired},
                   });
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

}  // namespace onnxfit
