#include "session/compiler.h"

#include <list>

#include "autodiff/gradients.h"
#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "base/error.h"
#include "parallel/micro_batches.h"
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
  if (options.device == "cuda") return makeCudaBackend(layouts.ofActivations);
  if (options.device == "reference") return makeReferenceBackend();
  reject("--device \"{}\" is not available. Use cpu or cuda.", options.device);
}

}  // namespace

Compiler::Compiler(const onnx::Model& model, const StoredTensors& tensors, const CommonOptions& options, int threads,
                   const Distribution& distribution, LayoutChoice layouts)
    : model_(model), tensors_(tensors), distribution_(distribution), backend_(makeBackend(options, threads, layouts)) {
  layouts_ = std::move(layouts.ofStates);
  layouts_.resize(distribution.mesh.devices);
  usesBFloat16_ = options.precision == "bf16";
  for (const StoredTensor& tensor : tensors) byName_[tensor.name] = &tensor;
}

Graph Compiler::forward(const Recipe& recipe, const Batch& batch, NamedTensors* knownInputs) const {
  if (batch.microBatches.empty()) {
    Graph graph = splitLayers(importGraph(model_, tensors_, recipe, batch, knownInputs), distribution_, *backend_);
    graph = optimiseForward(std::move(graph), *backend_, layouts_[distribution_.position().device]);
    return distribution_.mesh.stages > 1 ? markStages(graph, distribution_.stages) : std::move(graph);
  }
  std::list<Graph> distinct;
  std::vector<const Graph*> graphs;
  NamedTensors known;
  for (int64_t i = 0; i < std::ssize(batch.microBatches); ++i) {
    const Batch& part = batch.microBatches[i];
    if (i == 0 || !known.empty() || !part.hasTypesOf(batch.microBatches[i - 1])) {
      distinct.push_back(forward(recipe, part, &known));
    }
    graphs.push_back(&distinct.back());
    for (const auto& [name, value] : known) {
      if (knownInputs != nullptr) (*knownInputs)[inMicroBatch(i, name)] = value;
    }
  }
  return joinMicroBatches(graphs);
}

Graph Compiler::compile(const Recipe& recipe, const Batch& batch, NamedTensors* knownInputs) const {
  Graph graph = forward(recipe, batch, knownInputs);
  if (recipe.complete) recipe.complete(graph);
  graph = dropStraightThroughs(std::move(graph), *backend_);
  if (recipe.recomputation != Recomputation::None) {
    graph = recompute(std::move(graph), /*segments=*/recipe.recomputation == Recomputation::All, *backend_);
  }
  const auto placeLeaf = [&](Op leaf, const std::string& name, const TensorType& type) {
    return leaf == Op::State ? placeState(name, type) : batch.placementOf(name);
  };
  const auto homeOf = [&](const std::string& state) { return distribution_.stages.homeOf(weightOf(state)); };
  graph = distribute(std::move(graph), distribution_, placeLeaf, homeOf, *backend_);
  if (!usesBFloat16_ || recipe.needsFloat32) return optimiseStep(std::move(graph), *backend_);
  return lowerPrecision(optimiseStep(allowRounding(std::move(graph), *backend_), *backend_), *backend_);
}

Graph Compiler::survey(const Recipe& recipe, const Batch& batch) const {
  return revealStructure(importGraph(model_, tensors_, recipe, batch), *backend_);
}

WeightLayouts Compiler::chooseLayouts(const Recipe& loss, const Batch& batch) const {
  Graph graph =
      optimiseForward(splitLayers(importGraph(model_, tensors_, loss, batch), distribution_, *backend_), *backend_);
  std::set<std::string> weights;
  Values trained;
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::State) continue;
    const std::string& name = node->attributes.text("name");
    if (byName_.at(name)->role != StoredTensor::Role::Statistic) weights.insert(name);
    if (byName_.at(name)->role == StoredTensor::Role::Trained) trained.push_back(node->result());
  }
  gradients(graph.outputs.at(0).value, trained);
  return onnxfit::chooseLayouts(graph, weights, backend_->layoutRules().creator);
}

std::string Compiler::weightOf(const std::string& state) const {
  const std::string suffix = state.substr(state.find('/') + 1);
  return !byName_.contains(state) && byName_.contains(suffix) ? suffix : state;
}

Holding Compiler::holding(const std::string& state, const TensorType& type, int64_t rank) const {
  const auto [device, replica, stage] = distribution_.mesh.positionOf(rank);
  const std::string weight = weightOf(state);
  Holding held{.isHeld = stage == distribution_.stages.homeOf(weight), .device = device, .layout = {type.shape}};
  if (distribution_.layers.splits.contains(weight)) {
    held.split = distribution_.layers.splits.at(weight);
    held.layout.shape = held.split->partShape(type.shape, device);
  }
  if (layouts_[device].contains(weight)) held.layout = layouts_[device].at(weight);

  const Placement placement = placeState(state, type);
  held.isShard = placement.kind == Placement::Kind::Shard;
  const int64_t members = held.isShard ? placement.group.size : 1;
  held.type = placement.localType({type.dtype, held.layout.storedShape()}, replica);
  if (held.isHeld) held.chunk = chunkOf(elementCount(held.layout.shape), members, replica % members);
  held.answers = held.isHeld && replica < members && (held.split || device == 0);
  return held;
}

Placement Compiler::placeState(const std::string& name, const TensorType& type) const {
  // A part is sharded if its whole tensor would be, so that all devices decide alike.
  const std::string weight = weightOf(name);
  const TensorType whole = distribution_.layers.splits.contains(weight) ? stateType(*byName_.at(weight)) : type;
  const auto shardedFrom = [&](ShardLevel level, const Placement& otherwise) {
    return distribution_.shards(level, whole) ? Placement::shard(distribution_.shardGroup) : otherwise;
  };
  // Each replica adds up its own micro-batches, and they meet once, in the last.
  Placement ownSum = Placement::summed(Grouping::all(distribution_.replicas()));
  if (const auto stored = byName_.find(name); stored != byName_.end()) {
    const bool isStatistic = stored->second->role == StoredTensor::Role::Statistic;
    return isStatistic ? Placement::whole() : shardedFrom(ShardLevel::Weights, Placement::whole());
  }
  if (isOutputAccumulator(name)) return ownSum;
  if (isRowIndexAccumulator(name) || isFaultRecord(name)) return Placement::whole();
  if (isGradientAccumulator(name)) return shardedFrom(ShardLevel::Gradients, ownSum);
  return shardedFrom(ShardLevel::Optimizer, Placement::whole());
}

}  // namespace onnxfit
