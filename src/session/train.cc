// The `train` command.
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "onnx/editor.h"
#include "onnx/reader.h"
#include "onnx/writer.h"
#include "session/feeds.h"
#include "session/profile.h"
#include "session/ragged_inputs.h"
#include "session/step_log.h"
#include "session/trainer.h"
#include "train/dropout.h"
#include "train/head.h"
#include "train/separate.h"

namespace onnxfit {
namespace {

void checkOutputs(const onnx::Model& model, const TrainOptions& options) {
  if (options.out.empty()) reject("--out is missing: give the path of the tuned model");
  onnx::checkOutputPath(model, options.out);
  refuseOverwrite(options.out, {options.data, options.eval_data});
  refuseOverwrite(options.log, {options.data, options.eval_data, options.out});
  refuseOverwrite(options.log, model.paths());
}

/// Adds the head, and points the loss at it. Returns the names of its weights.
onnx::Names attachHead(onnx::Model& model, TrainOptions& options, const ArrayFile& file, const Observer& observer) {
  const HeadSpec spec = HeadSpec::parse(options.head, options.pool);
  if (options.loss.empty()) {
    options.loss = spec.kind == HeadSpec::Kind::Regressor ? "mse" : spec.size == 1 ? "bce" : "cross-entropy";
  }
  const LossSpec loss = LossSpec::parse(options.loss);
  if (loss.kind == LossSpec::Kind::Output) reject("a loss that the graph computes cannot reach a new --head");
  const std::string source = chooseOutput(model, options.model_output);
  requireSupported(model, {source});

  const std::vector<onnx::ValueRecord> inputs = neededInputs(model, {source});
  Dataset data(file.path, arraysFor(inputs, file), raggedInputs(model, {source}));
  const Ints probe = probeExamples(data, fixedBatchSize(inputs));
  const NamedTensors batch = data.batch(probe);
  const auto typeOf = [&](const std::string& name) {
    NamedTensors known;
    const Recipe recipe{.settings = {.mode = onnx::Mode::Inference}, .tensors = {name}};
    return importGraph(model, {}, recipe, batch, std::ssize(probe), known).outputs[0].value.type();
  };
  Shape labelShape = file.get(chooseLabels(loss, options.labels, file), "the loss (--labels names another)").shape();
  if (!labelShape.empty()) labelShape[0] = std::ssize(probe);
  const HeadContext context{typeOf, std::bind_front(notify, observer), labelShape, options.seed};
  const bool isOutput = std::ranges::count(model.graph.outputNames(), source) > 0;
  options.model_output.clear();
  return addHead(model, spec, source, /*replaceLastLayer=*/isOutput, context);
}

bool couplesExamples(const Session& session, const Task& task) {
  const auto updatesStatistics = [&](const Executable* executable) {
    return std::ranges::any_of(session.tensors(), [&](const StoredTensor& tensor) {
      return tensor.role == StoredTensor::Role::Statistic &&
             std::ranges::count(executable->graph().updates, tensor.name, &NamedValue::name) > 0;
    });
  };
  return task.loss().kind == LossSpec::Kind::Output || std::ranges::any_of(session.executables(), updatesStatistics);
}

std::string describeRun(const StoredTensors& tensors, const Dataset& data, int64_t steps) {
  int64_t parameters = 0;
  int64_t count = 0;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.role != StoredTensor::Role::Trained || !tensor.isState()) continue;
    parameters += tensor.value.size();
    ++count;
  }
  return fmt::format("Training {} parameters in {} tensors on {} examples for {} steps.", parameters, count,
                     data.size(), steps);
}

}  // namespace

TrainResult train(const TrainOptions& givenOptions, const Observer& observer) {
  TrainOptions options = givenOptions;
  const Optimizer optimizer(options);
  if (options.head.empty() && options.pool != TrainOptions().pool) reject("--pool must be used with --head");
  onnx::Model model = onnx::readModel(options.model);
  checkOutputs(model, options);
  ArrayFile file = ArrayFile::read(options.data);

  separateMergedParameters(model);
  const onnx::Names head = options.head.empty() ? onnx::Names() : attachHead(model, options, file, observer);
  const Task task(model, options, observer);
  StoredTensors tensors = findWeights(model, {task.lossTensor()});
  selectWeights(tensors, options, head);
  Dataset data = task.load(std::exchange(file, {}), tensors);
  std::optional<Dataset> heldOut;
  if (!options.eval_data.empty()) heldOut = task.load(ArrayFile::read(options.eval_data), tensors);

  const onnx::Model trainingModel =
      withDropout(model, task.lossTensor(), options.dropout, std::bind_front(notify, observer));
  Session session(trainingModel, std::move(tensors), options);
  Trainer trainer(session, task, data, optimizer, options);
  StepLog log(options.log);
  notify(observer, describeRun(session.tensors(), data, trainer.totalSteps()));
  TrainResult result;
  for (int64_t step = 1; step <= trainer.totalSteps(); ++step) {
    StepReport& report = result.last_step = trainer.step(step);
    if (step == 1 && trainer.accumulates() && couplesExamples(session, task)) {
      notify(observer,
             "This model couples the examples of a batch (by batch norm or its own loss). Each micro-batch is "
             "computed on its own, and they are averaged by their number of examples.");
    }
    if (heldOut && (trainer.endsEpoch(step) || step == trainer.totalSteps())) {
      report.evaluation = task.evaluate(session, *heldOut);
    }
    log.write(report);
    if (observer.step) observer.step(report);
  }
  if (options.profile && trainer.totalSteps() > 0) {
    result.profile =
        profileTable(session.executables(), std::max<int64_t>(trainer.totalSteps() - 1, 1), session.backend());
  }

  session.finishInto(model);
  onnx::switchToInference(model);
  onnx::writeModel(model, options.out);
  return result;
}

}  // namespace onnxfit
