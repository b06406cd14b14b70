#include "engine/prediction.h"

#include <algorithm>

#include "base/notice.h"
#include "onnx/collectives.h"

namespace onnxfit {
namespace {

/// Whether the arrays hold another number of examples than a model of fixed batch size takes.
bool needsBatches(const InputRecords& inputs, const NamedTensors& arrays) {
  return std::ranges::any_of(inputs, [&](const onnx::ValueRecord& input) {
    if (!arrays.contains(input.name) || !showsBatchSize(input)) return false;
    const Shape& shape = arrays.at(input.name).shape();
    return input.shape && !shape.empty() && input.shape->front().size.value_or(shape[0]) != shape[0];
  });
}

/// One replica's entry of each input's array.
ArrayFile entriesOf(ArrayFile file, const InputRecords& inputs, int64_t replica, int64_t replicas) {
  for (const onnx::ValueRecord& input : inputs) {
    if (!file.arrays.contains(input.name)) continue;
    Tensor& array = file.arrays[input.name];
    if (array.rank() == 0 || array.shape()[0] != replicas) {
      reject("{}: its shape is {}, but --per-replica needs a first axis of {}, with an entry for each replica",
             describeArray(file.path, input.name), toString(array.shape()), replicas);
    }
    array = chunkOf(array, chunkOf(array.size(), replicas, replica)).reshaped(sublist(array.shape(), 1, array.rank()));
  }
  return file;
}

class UnjoinableOutput : public UserError {
 public:
  using UserError::UserError;
};

/// Computes some tensors for some arrays, on one rank.
class Runner {
 public:
  Runner(const Engine& engine, Rank& rank, const ModelInputs& inputs, const ArrayFile& file, const onnx::Names& tensors,
         onnx::Mode mode)
      : rank_(rank),
        observer_(&rank == &engine.firstRank() ? engine.observer() : Observer()),
        inputs_(inputs),
        path_(file.path),
        arrays_(arraysFor(inputs.records, file)) {
    const std::set<std::string> distinct(tensors.begin(), tensors.end());
    spec_ = {GraphSpec::Kind::Tensors, mode, {distinct.begin(), distinct.end()}};
  }

  const NamedTensors& arrays() const { return arrays_; }
  NamedTensors whole() { return runOn(wholeBatch(arrays_)); }

  /// If the size is fixed, the last batch is filled up with repeats, whose outputs are dropped.
  NamedTensors inBatches(int64_t size, bool isDivided = true) {
    const auto data = std::make_shared<const Dataset>(path_, arrays_, inputs_.ragged);
    const Mesh& mesh = rank_.plan().mesh();
    Batcher batcher({.replicas = isDivided ? mesh.replicas : 1, .fixedSize = inputs_.fixedBatch},
                    isDivided ? mesh.positionOf(rank_.communicator().rank()).replica : 0);
    NamedTensors results;
    for (int64_t first = 0; first < data->size(); first += size) {
      const int64_t real = std::min(size, data->size() - first);
      const Batch batch = batcher.batch({data, range(first, first + real), first}, {0, real});
      for (const auto& [name, part] : runOn(batch)) {
        if (first == 0 && part.rank() > 0)
          results[name] = Tensor({part.dtype(), replaced(part.shape(), 0, data->size())});
        Tensor& result = results[name];
        if (part.shape() != replaced(result.shape(), 0, batch.examples)) {
          throw UnjoinableOutput(formatMessage(
              "output \"{}\" has shape {} for {} examples, so its batches cannot be joined. Leave out --batch-size.",
              name, toString(part.shape()), batch.examples));
        }
        const int64_t rowBytes = part.type().bytes() / batch.examples;
        std::copy_n(part.data(), real * rowBytes, result.data() + first * rowBytes);
      }
    }
    return results;
  }

 private:
  NamedTensors runOn(const Batch& batch) {
    if (observer_.batch) observer_.batch();
    if (batch.firstExample == 0)
      checkIndicesAhead(rank_.executable(spec_, batch).graph(), path_, arrays_, std::identity());
    return rank_.run(spec_, batch, path_);
  }

  Rank& rank_;
  Observer observer_;
  const ModelInputs& inputs_;
  std::string path_;
  NamedTensors arrays_;
  GraphSpec spec_;
};

/// Each output of all replicas, along a new first axis.
NamedTensors stackReplicas(Communicator& communicator, NamedTensors outputs) {
  const int64_t replicas = communicator.size();
  for (auto& [name, own] : outputs) {
    const std::vector<std::string> shapes = communicator.gatherText(toString(own.shape()));
    if (std::ranges::count(shapes, shapes[0]) != replicas) {
      reject("output \"{}\" has other shapes on other replicas, so they do not make one array: {}", name,
             quotedList(shapes));
    }
    own = communicator.gatherChunks(own.reshaped({own.size()}), {own.dtype(), joined({replicas}, own.shape())},
                                    Grouping::all(replicas));
  }
  return outputs;
}

}  // namespace

void requireOneResult(const StepPlan& plan) {
  if (plan.mesh().replicas == 1 || !onnx::usesCollectives(plan.module->model)) return;
  reject(
      "{} contains collectives, so each replica needs inputs of its own. Add --per-replica to `run`, and give every "
      "array a first axis of {}.",
      plan.module->model.path, plan.mesh().replicas);
}

NamedTensors computeOutputs(Engine& engine, const ModelInputs& inputs, const ArrayFile& file,
                            const RunOptions& options) {
  const onnx::Names names = engine.module().model.graph.outputNames();
  if (!options.per_replica) requireOneResult(engine.plan());
  return engine.fromFirstRank([&](Rank& rank) {
    Communicator& own = rank.communicator();
    Runner runner(engine, rank, inputs,
                  options.per_replica ? entriesOf(file, inputs.records, own.rank(), own.size()) : file, names,
                  onnx::Mode::AsExported);
    const std::string implied = describeDecoderInputs(inputs.records, runner.arrays());
    if (!implied.empty() && own.rank() == 0) notify(engine.observer(), "{}: {}", file.path, implied);
    const std::optional<int64_t> size = inputs.fixedBatch ? inputs.fixedBatch : options.batch_size;
    const bool isBatched = size && (options.batch_size || needsBatches(inputs.records, runner.arrays()));
    const NamedTensors outputs = isBatched ? runner.inBatches(*size, !options.per_replica) : runner.whole();
    return options.per_replica ? stackReplicas(own, outputs) : outputs;
  });
}

NamedTensors predict(Engine& engine, const ArrayFile& file, const onnx::Names& tensors) {
  requireOneResult(engine.plan());
  const ModelInputs inputs(engine.module().model, tensors);
  const int64_t batchSize = engine.options().batch_size;
  return engine.fromFirstRank([&](Rank& rank) {
    Runner runner(engine, rank, inputs, file, tensors, onnx::Mode::Inference);
    if (inputs.fixedBatch)
      return needsBatches(inputs.records, runner.arrays()) ? runner.inBatches(*inputs.fixedBatch) : runner.whole();
    if (countExamples(runner.arrays(), inputs.ragged) <= batchSize) return runner.whole();
    try {
      return runner.inBatches(batchSize);
    } catch (const UnjoinableOutput&) {
      return runner.whole();
    }
  });
}

}  // namespace onnxfit
