#include "session/compiler.h"

#include "autodiff/gradients.h"
#include "backends/cpu/backend.h"
#include "backends/reference/backend.h"
#include "base/error.h"
#include "session/pipeline.h"
#include "train/step.h"

namespace onnxfit {
namespace {

std::unique_ptr<Backend> makeBackend(const CommonOptions& options, int threads, const LayoutChoice& layouts) {
  constexpr int kMostThreads = 4096;
  if (options.threads < 0 || options.threads > kMostThreads) reject("--threads must be from 1 to {}", kMostThreads);
  if (options.precision != "fp32" && options.precision != "bf16") {
    reject("--precision must be fp32 or bf16, not \"{}\"", options.precision);
  }
  if (options.device == "cpu") return makeCpuBackend(threads, layouts.ofActivations);
  if (options.device == "reference") return makeReferenceBackend();
  reject("--device \"{}\" is not available. Use cpu.", options.device);
}

}  // namespace

Compiler::Compiler(const onnx::Model& model, const StoredTensors& tensors, const CommonOptions& options, int threads,
                   const Distribution& distribution, LayoutChoice layouts)
    : model_(model), tensors_(tensors), distribution_(distribution), backend_(makeBackend(options, threads, layouts)) {
  layouts_ = std::move(layouts.ofStates);
  usesBFloat16_ = options.precision == "bf16";
  for (const StoredTensor& tensor : tensors) roles_[tensor.name] = tensor.role;
}

Graph Compiler::compile(const Recipe& recipe, const Batch& batch, NamedTensors* knownInputs) const {
  Graph graph = optimiseForward(importGraph(model_, tensors_, recipe, batch, knownInputs), *backend_, layouts_);
  if (recipe.complete) recipe.complete(graph);
  if (recipe.recomputation != Recomputation::None) {
    graph = recompute(std::move(graph), /*segments=*/recipe.recomputation == Recomputation::All, *backend_);
  }
  const auto placeLeaf = [&](Op leaf, const std::string& name, const TensorType& type) {
    if (leaf == Op::State) return placeState(name, type);
    return batch.partial.contains(name) ? Placement::split(batch.split) : Placement::whole();
  };
  const PartitionSpec spec{distribution_.replica, distribution_.shardGroup, placeLeaf};
  graph = optimiseStep(distribute(std::move(graph), spec, distribution_.bucketBytes, *backend_), *backend_);
  return usesBFloat16_ && !recipe.needsFloat32 ? lowerPrecision(std::move(graph), *backend_) : std::move(graph);
}

WeightLayouts Compiler::chooseLayouts(const Recipe& loss, const Batch& batch) const {
  Graph graph = optimiseForward(importGraph(model_, tensors_, loss, batch), *backend_);
  std::set<std::string> weights;
  Values trained;
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::State) continue;
    const std::string& name = node->attributes.text("name");
    if (roles_.at(name) != StoredTensor::Role::Statistic) weights.insert(name);
    if (roles_.at(name) == StoredTensor::Role::Trained) trained.push_back(node->result());
  }
  gradients(graph.outputs.at(0).value, trained);
  return onnxfit::chooseLayouts(graph, weights, backend_->layoutRules().creator);
}

WeightLayout Compiler::layoutOf(const std::string& state, const Shape& shape) const {
  return layouts_.contains(state) ? layouts_.at(state) : WeightLayout{shape};
}

Placement Compiler::placeState(const std::string& name, const TensorType& type) const {
  const auto shardedFrom = [&](ShardLevel level, const Placement& otherwise) {
    return distribution_.shards(level, type) ? Placement::shard(distribution_.shardGroup) : otherwise;
  };
  // Each replica adds up its own micro-batches, and they meet once, in the last.
  Placement ownSum = Placement::summed(Grouping::all(distribution_.replicas()));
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
