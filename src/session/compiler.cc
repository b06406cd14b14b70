#include "session/compiler.h"

#include "backends/cpu/backend.h"
#include "backends/reference/backend.h"
#include "base/error.h"
#include "session/pipeline.h"
#include "train/step.h"

namespace onnxfit {
namespace {

std::unique_ptr<Backend> makeBackend(const CommonOptions& options, int threads) {
  constexpr int kMostThreads = 4096;
  if (options.threads < 0 || options.threads > kMostThreads) reject("--threads must be from 1 to {}", kMostThreads);
  if (options.precision != "fp32") reject("--precision \"{}\" is not available. Use fp32.", options.precision);
  if (options.device == "cpu") return makeCpuBackend(threads);
  if (options.device == "reference") return makeReferenceBackend();
  reject("--device \"{}\" is not available. Use cpu.", options.device);
}

}  // namespace

Compiler::Compiler(const onnx::Model& model, const StoredTensors& tensors, const CommonOptions& options, int threads,
                   const Distribution& distribution)
    : model_(model), tensors_(tensors), distribution_(distribution), backend_(makeBackend(options, threads)) {
  for (const StoredTensor& tensor : tensors) roles_[tensor.name] = tensor.role;
}

Graph Compiler::compile(const Recipe& recipe, const Batch& batch, NamedTensors* knownInputs) const {
  Graph graph = optimiseForward(importGraph(model_, tensors_, recipe, batch, knownInputs), *backend_);
  if (recipe.complete) recipe.complete(graph);
  const auto placeLeaf = [&](Op leaf, const std::string& name, const TensorType& type) {
    if (leaf == Op::State) return placeState(name, type);
    return batch.partial.contains(name) ? Placement::split(batch.split) : Placement::whole();
  };
  const PartitionSpec spec{distribution_.replica, distribution_.shardGroup, placeLeaf};
  return optimiseStep(distribute(std::move(graph), spec, distribution_.bucketBytes, *backend_), *backend_);
}

Placement Compiler::placeState(const std::string& name, const TensorType& type) const {
  const auto shardedFrom = [&](ShardLevel level, const Placement& otherwise) {
    return distribution_.shards(level, type) ? Placement::shard(distribution_.shardGroup) : otherwise;
  };
  // Each replica adds up its own micro-batches, and they meet once, in the last.
  const Placement ownSum = Placement::summed(Grouping::all(distribution_.replicas()));
  if (const auto stored = roles_.find(name); stored != roles_.end()) {
    const bool isStatistic = stored->second == StoredTensor::Role::Statistic;
    return isStatistic ? Placement::whole() : shardedFrom(ShardLevel::Weights, Placement::whole());
  }
  if (isOutputAccumulator(name)) return ownSum;
  if (isRowIndexAccumulator(name)) return Placement::whole();
  if (isGradientAccumulator(name)) return shardedFrom(ShardLevel::Gradients, ownSum);
  return shardedFrom(ShardLevel::Optimizer, Placement::whole());
}

}  // namespace onnxfit
