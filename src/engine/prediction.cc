#include "engine/prediction.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/notice.h"
#include "onnx/collectives.h"

namespace onnxfit {
namespace {

/// Whether the arrays hold another number of examples than a model of fixed batch size takes.
bool needsBatches(const ModelInputs& inputs, const NamedTensors& arrays) {
  return std::ranges::any_of(inputs.records, [&](const onnx::ValueRecord& input) {
    return arrays.contains(input.name) && inputs.roles.at(input.name).role != InputRole::CacheSwitch &&
           !fitsDeclaredShape(input, arrays.at(input.name).shape(), -1);
  });
}

int64_t countExamples(const ModelInputs& inputs, const ArrayFile& file) {
  if (!inputs.ragged.empty()) return inputs.ragged[0].examples(file.arrays);
  const onnx::ValueRecord* primary = findPrimary(inputs.records, inputs.roles);
  if (primary == nullptr || file.arrays.at(primary->name).rank() == 0) return 0;
  return file.arrays.at(primary->name).shape()[inputs.roles.at(primary->name).exampleAxis.value()];
}

bool areClose(const Tensor& a, const Tensor& b, double tolerance) {
  double largest = 0;
  double difference = 0;
  for (int64_t i = 0; i < a.size(); ++i) {
    if (std::isfinite(a.real(i))) largest = std::max(largest, std::abs(a.real(i)));
    if (a.real(i) != b.real(i)) difference = std::max(difference, std::abs(a.real(i) - b.real(i)));
  }
  return difference <= tolerance * largest;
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

/// What is to be computed, and how the arrays may be divided for it.
struct Request {
  GraphSpec spec;
  const ModelInputs& inputs;
  const Signature* signature = nullptr;  ///< If there is a choice.
  std::optional<int64_t> batchSize;      ///< None feeds the arrays whole.
  bool isOptional = false;  ///< Batches only save memory, so they are given up if they would change the result.
  bool isDivided = true;    ///< Among the replicas.
};

/// Carries out a request on one rank.
class Runner {
 public:
  Runner(const Engine& engine, Rank& rank, const Request& request, const ArrayFile& file)
      : rank_(rank),
        observer_(&rank == &engine.firstRank() ? engine.observer() : Observer()),
        request_(request),
        path_(file.path),
        arrays_(request.inputs.arraysOf(file)) {}

  NamedTensors compute() {
    try {
      if (request_.batchSize) return inBatches(*request_.batchSize);
    } catch (const UnjoinableOutput&) {
      if (!request_.isOptional) throw;
    }
    checked_ = &arrays_;
    return runOn(wholeBatch(arrays_));
  }

 private:
  /// If the size is fixed, the last batch is filled up with repeats, whose outputs are dropped.
  NamedTensors inBatches(int64_t size) {
    const auto data = std::make_shared<const Dataset>(request_.inputs.datasetOf(path_, arrays_));
    const Mesh& mesh = rank_.plan().mesh();
    Batcher batcher({.replicas = request_.isDivided ? mesh.replicas : 1, .fixedSize = request_.inputs.fixedBatch},
                    request_.isDivided ? mesh.positionOf(rank_.communicator().rank()).replica : 0);
    NamedTensors results;
    const auto forEachPart = [&](int64_t first, int64_t count,
                                 const std::function<void(Tensor stored, const Tensor& computed)>& use) {
      const Batch batch = batcher.batch({data, range(first, first + count), first}, {0, count});
      for (const auto& [name, given] : runOn(batch)) {
        const Tensor part = given.rank() > 0 ? moveAxis(given, exampleAxisOf(name), 0) : given;
        if (first == 0 && part.rank() > 0)
          results[name] = Tensor({part.dtype(), replaced(part.shape(), 0, data->size())});
        if (part.shape() != replaced(results[name].shape(), 0, batch.examples)) {
          throw UnjoinableOutput(formatMessage(
              "output \"{}\" has shape {} for {} examples, so its batches cannot be joined. Leave out --batch-size.",
              name, toString(given.shape()), batch.examples));
        }
        const int64_t width = part.size() / batch.examples;
        use(chunkOf(results[name], {first * width, count * width}), chunkOf(part, {0, count * width}));
      }
    };
    checked_ = &data->arrays();
    for (int64_t first = 0; first < data->size(); first += size) {
      forEachPart(first, std::min(size, data->size() - first),
                  [](Tensor stored, const Tensor& computed) { copyBytes(computed.bytes(), stored.data()); });
      // An example's result may depend on its place in the batch, or on the batch's size, and still on no other
      // example.
      if (first > 0 || !request_.isOptional || size == 1) continue;
      const double tolerance = rank_.plan().options.precision == "fp32" ? 1e-3 : 5e-2;
      bool isSame = true;
      forEachPart(size - size / 2, size / 2, [&](const Tensor& stored, const Tensor& computed) {
        isSame &= areClose(stored, computed, tolerance);
      });
      if (rank_.communicator().greatest(isSame ? 0 : 1) > 0) throw UnjoinableOutput("");
    }
    for (auto& [name, result] : results) result = moveAxis(result, 0, exampleAxisOf(name));
    return results;
  }

  int64_t exampleAxisOf(const std::string& name) const {
    return request_.signature != nullptr ? request_.signature->tensors.at(name).exampleAxis.value_or(0) : 0;
  }

  NamedTensors runOn(const Batch& batch) {
    if (observer_.batch) observer_.batch();
    if (checked_ != nullptr)
      checkIndicesAhead(rank_.forwardGraph(request_.spec, batch), path_, *std::exchange(checked_, nullptr),
                        std::identity());
    return rank_.run(request_.spec, batch, path_);
  }

  Rank& rank_;
  Observer observer_;
  const Request& request_;
  std::string path_;
  NamedTensors arrays_;
  const NamedTensors* checked_ = nullptr;  // Before the next batch.
};

/// Batches of `size` examples if `isAsked`, and otherwise where they are needed, or give the same result.
NamedTensors compute(Engine& engine, const ModelInputs& declared, const ArrayFile& file, const GraphSpec& spec,
                     int64_t size, bool isAsked) {
  requireOneResult(engine.plan());
  const NamedTensors arrays = declared.arraysOf(file);
  const bool isForced = needsBatches(declared, arrays);
  const bool isLarge = !declared.fixedBatch && std::ranges::any_of(arrays, [&](const auto& entry) {
    return entry.second.rank() > 0 &&
           std::ranges::max(sublist(entry.second.shape(), 0, std::min<int64_t>(entry.second.rank(), 2))) > size;
  });
  const Signature* signature = isAsked || isForced || isLarge || arrays.size() < declared.records.size()
                                   ? &engine.module().signatureOf(spec.names, file)
                                   : nullptr;
  Request request{spec, signature != nullptr ? signature->inputs : declared, signature};
  if (signature != nullptr && (isForced || (isAsked && !signature->rowsAreSequence))) {
    request.batchSize = request.inputs.fixedBatch.value_or(size);
  } else if (signature != nullptr && signature->failure.empty() && !request.inputs.fixedBatch &&
             countExamples(request.inputs, file) > size) {
    request.isOptional = std::ranges::none_of(signature->tensors, [&](const auto& entry) {
      return entry.second.isIndependent != Answer::Yes && request.inputs.ragged.empty();
    });
    if (request.isOptional) request.batchSize = size;
  }
  return engine.fromFirstRank([&](Rank& rank) { return Runner(engine, rank, request, file).compute(); });
}

GraphSpec specOf(const onnx::Names& tensors, onnx::Mode mode) {
  const std::set<std::string> distinct(tensors.begin(), tensors.end());
  return {GraphSpec::Kind::Tensors, mode, {distinct.begin(), distinct.end()}};
}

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

NamedTensors computeOutputs(Engine& engine, const onnx::Names& tensors, const ArrayFile& file,
                            const RunOptions& options) {
  const ModelInputs inputs(engine.module().model, tensors);
  const GraphSpec spec = specOf(tensors, onnx::Mode::AsExported);
  const std::string implied = describeImpliedInputs(inputs.records, inputs.roles, file.arrays);
  if (!implied.empty()) notify(engine.observer(), "{}: {}", file.path, implied);
  if (!options.per_replica)
    return compute(engine, inputs, file, spec, options.batch_size.value_or(engine.options().batch_size),
                   options.batch_size.has_value());
  return engine.fromFirstRank([&](Rank& rank) {
    Communicator& own = rank.communicator();
    const ArrayFile entries = entriesOf(file, inputs.records, own.rank(), own.size());
    Request request{.spec = spec, .inputs = inputs, .isDivided = false};
    if (options.batch_size || needsBatches(inputs, inputs.arraysOf(entries)))
      request.batchSize = inputs.fixedBatch ? inputs.fixedBatch : options.batch_size;
    return stackReplicas(own, Runner(engine, rank, request, entries).compute());
  });
}

NamedTensors predict(Engine& engine, const ArrayFile& file, const onnx::Names& tensors) {
  return compute(engine, {engine.module().model, tensors}, file, specOf(tensors, onnx::Mode::Inference),
                 engine.options().batch_size, /*isAsked=*/false);
}

}  // namespace onnxfit
