// The `eval` and `run` commands.
#include <algorithm>

#include "base/error.h"
#include "data/npz.h"
#include "onnx/reader.h"
#include "session/decoder_inputs.h"
#include "session/feeds.h"
#include "session/ragged_inputs.h"
#include "session/task.h"

namespace onnxfit {
namespace {

/// The weights as States, which every batch shape's executable can share.
StoredTensors frozenWeights(const onnx::Model& model, const onnx::Names& outputs) {
  StoredTensors tensors = findWeights(model, outputs);
  for (StoredTensor& tensor : tensors) {
    if (tensor.role != StoredTensor::Role::Constant) tensor.role = StoredTensor::Role::Frozen;
  }
  return tensors;
}

/// Whether the arrays hold another number of examples than a model of fixed batch size takes.
bool needsBatches(const std::vector<onnx::ValueRecord>& inputs, const NamedTensors& arrays) {
  return std::ranges::any_of(inputs, [&](const onnx::ValueRecord& input) {
    if (!arrays.contains(input.name) || !showsBatchSize(input)) return false;
    const Shape& shape = arrays.at(input.name).shape();
    return input.shape && !shape.empty() && input.shape->front().size.value_or(shape[0]) != shape[0];
  });
}

class Runner {
 public:
  Runner(const onnx::Model& model, const RunOptions& options, NamedTensors arrays)
      : session_(model, frozenWeights(model, model.graph.outputNames()), options),
        recipe_{.name = "run", .tensors = model.graph.outputNames()},
        path_(options.data),
        arrays_(std::move(arrays)),
        ragged_(raggedInputs(model, recipe_.tensors)) {
    std::ranges::sort(recipe_.tensors);
    recipe_.tensors.erase(std::unique(recipe_.tensors.begin(), recipe_.tensors.end()), recipe_.tensors.end());
  }

  NamedTensors whole() { return runOn(arrays_, 1, 0); }

  /// If the size is fixed, the last batch is filled up with repeats, whose outputs are dropped.
  NamedTensors inBatches(int64_t size, bool isFixed) {
    Dataset data(path_, arrays_, ragged_);
    NamedTensors results;
    for (int64_t first = 0; first < data.size(); first += size) {
      Ints examples = range(first, first + std::min(size, data.size() - first));
      const int64_t real = std::ssize(examples);
      if (isFixed) examples.resize(size, first);
      for (const auto& [name, part] : runOn(data.batch(examples), std::ssize(examples), first)) {
        if (first == 0 && part.rank() > 0)
          results[name] = Tensor({part.dtype(), replaced(part.shape(), 0, data.size())});
        Tensor& result = results[name];
        if (part.shape() != replaced(result.shape(), 0, std::ssize(examples))) {
          reject("output \"{}\" has shape {} for {} examples, so its batches cannot be joined. Leave out --batch-size.",
                 name, toString(part.shape()), examples.size());
        }
        const int64_t rowBytes = part.type().bytes() / std::ssize(examples);
        std::copy_n(part.data(), real * rowBytes, result.data() + first * rowBytes);
      }
    }
    return results;
  }

 private:
  NamedTensors runOn(NamedTensors batch, int64_t examples, int64_t first) {
    Executable& executable = session_.executable(recipe_, batch, examples);
    if (first == 0) checkIndicesAhead(executable.graph(), path_, arrays_, std::identity());
    batch.merge(randomKey(RandomStream(0), first));
    return within(path_, [&] { return executable(batch); });
  }

  Session session_;
  Recipe recipe_;
  std::string path_;
  NamedTensors arrays_;
  RaggedGroups ragged_;
};

}  // namespace

Evaluation evaluate(const EvalOptions& options, const Observer& observer) {
  const onnx::Model model = onnx::readModel(options.model);
  const Task task(model, options, observer);
  StoredTensors tensors = frozenWeights(model, {task.lossTensor()});
  Dataset data = task.load(ArrayFile::read(options.data), tensors);
  Session session(model, std::move(tensors), options);
  return task.evaluate(session, data);
}

void run(const RunOptions& options, const Observer& observer) {
  if (options.batch_size.value_or(1) < 1) reject("--batch-size must be at least 1");
  const onnx::Model model = onnx::readModel(options.model);
  refuseOverwrite(options.out, model.paths());
  refuseOverwrite(options.out, {options.data});
  checkWritable(options.out);
  requireSupported(model, model.graph.outputNames());
  const std::vector<onnx::ValueRecord> inputs = neededInputs(model, model.graph.outputNames());
  const NamedTensors arrays = arraysFor(inputs, ArrayFile::read(options.data));
  if (const std::string notice = describeDecoderInputs(inputs, arrays); !notice.empty()) {
    notify(observer, fmt::format("{}: {}", options.data, notice));
  }

  Runner runner(model, options, arrays);
  const std::optional<int64_t> fixed = fixedBatchSize(inputs);
  const std::optional<int64_t> size = fixed ? fixed : options.batch_size;
  const bool isBatched = size && (options.batch_size || needsBatches(inputs, arrays));
  NamedTensors outputs = isBatched ? runner.inBatches(*size, fixed.has_value()) : runner.whole();
  for (const onnx::ValueRecord& output : model.graph.outputs) {
    // 16-bit floats were computed as float32.
    Tensor& value = outputs.at(output.name);
    if (output.dtype && onnx::computeType(*output.dtype) == value.dtype()) value = value.converted(*output.dtype);
  }
  writeNpz(options.out, outputs);
}

}  // namespace onnxfit
