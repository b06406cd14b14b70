// The `train` command.
#include <algorithm>

#include "base/error.h"
#include "comm/launch.h"
#include "onnx/editor.h"
#include "onnx/writer.h"
#include "session/commands.h"
#include "session/footprint.h"
#include "session/job.h"
#include "session/step_log.h"

namespace onnxfit {
namespace {

using Role = StoredTensor::Role;

void checkOutputs(const onnx::Model& model, const TrainOptions& options) {
  if (options.out.empty()) reject("--out is missing: give the path of the tuned model");
  onnx::checkOutputPath(model, options.out);
  refuseOverwrite(options.out, {options.data, options.eval_data});
  checkReportFiles(model, options);
}

Settings describeRun(const TrainingSetup& setup, const RunCheckpoints& checkpoints) {
  Settings settings = withFiles(describe(setup.options()), setup.model(), setup.data().arrays());
  settings["the held-out data's checksum"] = setup.heldOut() ? fingerprint(setup.heldOut()->arrays()) : "";
  settings["the step to resume from"] = std::to_string(checkpoints.start().position.step);
  return settings;
}

std::string announce(const TrainingSetup& setup, const Trainer& trainer) {
  if (const int64_t step = trainer.state().position.step; step > 0 && trainer.isDone()) {
    return fmt::format("The run has had {} steps already. For more, raise --steps or --epochs.", step);
  }
  int64_t parameters = 0;
  for (const TrainedWeight& weight : setup.weights()) parameters += weight.type.size();
  if (trainer.isFed()) return fmt::format("Training {} parameters in {} tensors.", parameters, setup.weights().size());
  const int64_t replicas = setup.distribution().replicas();
  return fmt::format("Training {} parameters in {} tensors on {} examples for {} steps{}.", parameters,
                     setup.weights().size(), setup.data().size(), trainer.totalSteps() - trainer.state().origin.step,
                     replicas > 1 ? fmt::format(", on {} replicas", replicas) : "");
}

}  // namespace

void checkReportFiles(const onnx::Model& model, const TrainOptions& options) {
  refuseOverwrite(options.log, {options.data, options.eval_data, options.out});
  refuseOverwrite(options.log, model.paths());
  refuseOverwrite(options.trace, {options.data, options.eval_data, options.out, options.log});
  refuseOverwrite(options.trace, model.paths());
  if (!options.trace.empty()) checkWritable(options.trace);
}

void collectWeights(Session& session, onnx::Model& model, const std::set<std::string>& alsoChanged) {
  const StoredTensors& tensors = session.compiler().tensors();
  const bool isRankZero = session.communicator().rank() == 0;
  for (const StoredTensor& tensor : tensors) {
    const StoredTensor& original = originalOf(tensor, tensors);
    if (tensor.role != Role::Trained && tensor.role != Role::Statistic && !alsoChanged.contains(original.name))
      continue;
    Tensor value = session.read(original.name, stateType(original));
    if (!isRankZero) continue;
    value = value.converted(tensor.value.dtype());
    if (!value.allFinite()) {
      reject("training made \"{}\" infinite or NaN as {}, so nothing was written. Try a lower --lr, or --clip-norm.",
             tensor.name, nameOf(value.dtype()));
    }
    onnx::TensorRecord& record = *model.graph.storedTensor(tensor.name);
    record.value = tensor.isTransposedCopy ? value.transposed({1, 0}) : value;
    record.edited = true;
  }
}

TrainResult takeSteps(Trainer& trainer, Session& session, const TrainingSetup& setup, const RunCheckpoints& checkpoints,
                      const cpu::Limits& limits, const Observer& observer) {
  const bool isRankZero = session.communicator().rank() == 0;
  StepLog log(isRankZero ? setup.options().log : "", checkpoints.start().position.step);
  notify(observer, announce(setup, trainer));
  TrainResult result;
  while (!trainer.isDone()) {
    result.last_step = trainer.step();
    log.write(result.last_step);
    checkpoints.saveIfDue(session, trainer);
    if (observer.step) observer.step(result.last_step);
  }
  if (setup.options().profile && trainer.timedSteps() > 0) {
    result.profile = profileTables(session.executables(), trainer.timedSteps(), session.compiler().backend(), limits);
  }
  return result;
}

void writeTuned(onnx::Model tuned, const std::string& path) {
  onnx::switchToInference(tuned);
  onnx::writeModel(tuned, path);
}

TrainResult train(const TrainOptions& options, const Observer& givenObserver) {
  const Observer observer = onRankZero(givenObserver);
  TrainResult result;
  together([&] {
    TrainingSetup setup(options, observer);
    if (rank() == 0) checkOutputs(setup.model(), options);
    const RunCheckpoints checkpoints(setup, observer);
    requireAgreement([&] { return describeRun(setup, checkpoints); });
    setup.chooseLayouts();
    fitInMemory(setup, observer);

    onnx::Model tuned = setup.model();
    runReplicas(setup.distribution().replicas(), options.threads, [&](Communicator& communicator, int threads) {
      const cpu::Limits limits = options.profile ? cpu::measureLimits(threads) : cpu::Limits();
      const RunPadding padding = RunPadding::find(setup, communicator, threads);
      Session session(setup.compiler(communicator.rank(), threads), communicator);
      checkpoints.restore(session);
      Trainer trainer(session, setup, checkpoints.start(), padding);
      TrainResult own =
          takeSteps(trainer, session, setup, checkpoints, limits, onRankZero(observer, communicator.rank()));
      session.keepOnlyWeights();
      collectWeights(session, tuned);
      if (communicator.rank() == rank()) result = std::move(own);
    });
    if (rank() == 0) writeTuned(std::move(tuned), options.out);
  });
  return result;
}

}  // namespace onnxfit
