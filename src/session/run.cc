// The `run` command.
#include <algorithm>

#include "base/error.h"
#include "comm/launch.h"
#include "data/npz.h"
#include "onnx/collectives.h"
#include "session/adaptation.h"
#include "session/commands.h"
#include "session/decoder_inputs.h"
#include "session/feeds.h"
#include "session/job.h"
#include "session/precision.h"
#include "session/ragged_inputs.h"
#include "session/task.h"

namespace onnxfit {
namespace {

using Inputs = std::vector<onnx::ValueRecord>;

/// Whether the arrays hold another number of examples than a model of fixed batch size takes.
bool needsBatches(const Inputs& inputs, const NamedTensors& arrays) {
  return std::ranges::any_of(inputs, [&](const onnx::ValueRecord& input) {
    if (!arrays.contains(input.name) || !showsBatchSize(input)) return false;
    const Shape& shape = arrays.at(input.name).shape();
    return input.shape && !shape.empty() && input.shape->front().size.value_or(shape[0]) != shape[0];
  });
}

/// One replica's entry of each input's array.
ArrayFile entriesOf(ArrayFile file, const Inputs& inputs, int64_t replica, int64_t replicas) {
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

class Runner {
 public:
  Runner(Session& session, const onnx::Names& tensors, onnx::Mode mode, std::string path, NamedTensors arrays,
         const Observer& observer)
      : session_(session),
        observer_(observer),
        recipe_{.name = recipeName("run", tensors),
                .settings = {.mode = mode, .replicas = session.communicator().size()},
                .tensors = tensors},
        path_(std::move(path)),
        arrays_(std::move(arrays)),
        ragged_(raggedInputs(session.compiler().model(), recipe_.tensors)) {
    std::ranges::sort(recipe_.tensors);
    recipe_.tensors.erase(std::unique(recipe_.tensors.begin(), recipe_.tensors.end()), recipe_.tensors.end());
  }

  NamedTensors whole() { return runOn({.arrays = arrays_}, 0); }

  /// If the size is fixed, the last batch is filled up with repeats, whose outputs are dropped.
  NamedTensors inBatches(const Batcher& batcher, int64_t size) {
    Dataset data(path_, arrays_, ragged_);
    NamedTensors results;
    for (int64_t first = 0; first < data.size(); first += size) {
      const int64_t real = std::min(size, data.size() - first);
      const Batch batch = batcher.batch(data, range(first, first + real));
      for (const auto& [name, part] : runOn(batch, first)) {
        if (first == 0 && part.rank() > 0)
          results[name] = Tensor({part.dtype(), replaced(part.shape(), 0, data.size())});
        Tensor& result = results[name];
        if (part.shape() != replaced(result.shape(), 0, batch.examples)) {
          throw UnjoinableOutput(fmt::format(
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
  NamedTensors runOn(const Batch& batch, int64_t first) {
    if (observer_.batch) observer_.batch();
    Executable& executable = session_.executable(recipe_, batch);
    if (first == 0) checkIndicesAhead(executable.graph(), path_, arrays_, std::identity());
    return within(path_, [&] { return executable(batch.inputs(RandomStream(0), first)); });
  }

  Session& session_;
  const Observer& observer_;
  Recipe recipe_;
  std::string path_;
  NamedTensors arrays_;
  RaggedGroups ragged_;
};

NamedTensors runReplica(Session& session, const RunOptions& options, const Inputs& inputs, const ArrayFile& file,
                        const Observer& observer) {
  Communicator& communicator = session.communicator();
  const int64_t replicas = communicator.size();
  const NamedTensors arrays =
      arraysFor(inputs, options.per_replica ? entriesOf(file, inputs, communicator.rank(), replicas) : file);
  if (const std::string notice = describeDecoderInputs(inputs, arrays); !notice.empty()) {
    notify(observer, fmt::format("{}: {}", options.data, notice));
  }
  Batcher batcher{communicator.rank(), replicas, fixedBatchSize(inputs)};
  if (options.per_replica) batcher = {.fixedSize = batcher.fixedSize};
  const std::optional<int64_t> size = batcher.fixedSize ? batcher.fixedSize : options.batch_size;
  const onnx::Names names = session.compiler().model().graph.outputNames();
  Runner runner(session, names, onnx::Mode::AsExported, options.data, arrays, observer);
  const bool isBatched = size && (options.batch_size || needsBatches(inputs, arrays));
  NamedTensors outputs = isBatched ? runner.inBatches(batcher, *size) : runner.whole();
  if (!options.per_replica) return outputs;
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

void writeOutputs(const onnx::Model& model, NamedTensors outputs, const std::string& path) {
  for (const onnx::ValueRecord& output : model.graph.outputs) {
    // 16-bit floats were computed as float32.
    Tensor& value = outputs.at(output.name);
    if (output.dtype && onnx::computeType(*output.dtype) == value.dtype()) value = value.converted(*output.dtype);
  }
  writeNpz(path, outputs);
}

}  // namespace

std::string recipeName(std::string kind, const onnx::Names& tensors) {
  for (const std::string& name : tensors) kind += '\0' + name;
  return kind;
}

NamedTensors computeTensors(Session& session, const ArrayFile& file, const onnx::Names& tensors, int64_t batchSize,
                            const Observer& observer) {
  if (batchSize < 1) reject("--batch-size must be at least 1");
  const onnx::Model& model = session.compiler().model();
  requireSupported(model, tensors);
  const Inputs inputs = neededInputs(model, tensors);
  const NamedTensors arrays = arraysFor(inputs, file);
  Runner runner(session, tensors, onnx::Mode::Inference, file.path, arrays, observer);
  const Batcher batcher{.fixedSize = fixedBatchSize(inputs)};
  if (batcher.fixedSize) {
    return needsBatches(inputs, arrays) ? runner.inBatches(batcher, *batcher.fixedSize) : runner.whole();
  }
  if (countExamples(arrays, raggedInputs(model, tensors)) <= batchSize) return runner.whole();
  try {
    return runner.inBatches(batcher, batchSize);
  } catch (const UnjoinableOutput&) {
    return runner.whole();
  }
}

void run(const RunOptions& options, const Observer& observer) {
  runJob(options, observer, [&] {
    if (options.batch_size.value_or(1) < 1) reject("--batch-size must be at least 1");
    const Distribution distribution(options);
    const CommonOptions machine = withUsablePrecision(options, onRankZero(observer));
    const onnx::Model model = readAdaptedModel(options);
    refuseOverwrite(options.out, model.paths());
    refuseOverwrite(options.out, {options.data});
    if (rank() == 0) checkWritable(options.out);
    requireSupported(model, model.graph.outputNames());
    if (distribution.replicas() > 1 && !options.per_replica && onnx::usesCollectives(model)) {
      reject(
          "{} contains collectives, so each replica needs inputs of its own. Add --per-replica, and give every "
          "array a first axis of {}.",
          model.path, distribution.replicas());
    }
    const Inputs inputs = neededInputs(model, model.graph.outputNames());
    const ArrayFile file = ArrayFile::read(options.data);
    const StoredTensors tensors = frozenWeights(model, model.graph.outputNames());
    requireAgreement([&] { return withFiles(describe(options), model, file.arrays); });

    NamedTensors outputs;
    const auto computeOutputs = [&](Communicator& communicator, int threads) {
      Session session({model, tensors, machine, threads, distribution.seenFrom(communicator.rank())}, communicator);
      NamedTensors own = runReplica(session, options, inputs, file, onRankZero(observer, communicator.rank()));
      if (communicator.rank() == 0) outputs = std::move(own);
    };
    runReplicas(distribution.replicas(), options.threads, computeOutputs, timeoutOf(options, observer));
    if (rank() == 0) writeOutputs(model, std::move(outputs), options.out);
  });
}

}  // namespace onnxfit
