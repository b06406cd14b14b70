// The `train` command.
#include <algorithm>

#include "base/error.h"
#include "comm/launch.h"
#include "onnx/editor.h"
#include "onnx/writer.h"
#include "session/commands.h"
#include "session/footprint.h"
#include "session/job.h"
#include "session/run_reports.h"
#include "session/step_log.h"

namespace onnxfit {
namespace {

using Role = StoredTensor::Role;

void checkOutputs(const TrainingSetup& setup) {
  const TrainOptions& options = setup.options();
  if (options.out.empty() && options.adapter_out.empty()) reject("--out is missing: give the path of the tuned model");
  if (!options.out.empty()) onnx::checkOutputPath(setup.model(), options.out);
  checkRunFiles(setup);
}

Settings describeRun(const TrainingSetup& setup, const RunCheckpoints& checkpoints) {
  Settings settings = withFiles(describe(setup.options()), setup.model(), setup.data().arrays());
  settings["the held-out data's checksum"] = setup.heldOut() ? fingerprint(setup.heldOut()->arrays()) : "";
  settings["the step to resume from"] = std::to_string(checkpoints.start().position.step);
  return settings;
}

std::string announce(const TrainingSetup& setup, const Trainer& trainer) {
  if (trainer.state().standings.callsForStop(setup.options())) {
    return "The run has stopped early already. For more steps, raise --early-stopping or leave it out.";
  }
  if (const int64_t step = trainer.state().position.step; step > 0 && trainer.isDone()) {
    return fmt::format("The run has had {} steps already. For more, raise --steps or --epochs.", step);
  }
  int64_t parameters = 0;
  for (const TrainedWeight& weight : setup.weights()) parameters += weight.type.size();
  if (trainer.isFed()) return fmt::format("Training {} parameters in {} tensors.", parameters, setup.weights().size());
  const Mesh& mesh = setup.distribution().mesh;
  std::string spread = mesh.replicas > 1 ? fmt::format(", on {} replicas", mesh.replicas) : "";
  if (mesh.stages > 1) {
    spread += fmt::format(", in {} stages with --accumulate {}", mesh.stages, setup.options().accumulate);
  }
  if (mesh.devices > 1) spread += fmt::format(", each layer on {} devices", mesh.devices);
  return fmt::format("Training {} parameters in {} tensors on {} examples for {} steps{}.", parameters,
                     setup.weights().size(), setup.data().size(), trainer.totalSteps() - trainer.state().origin.step,
                     spread);
}

}  // namespace

void checkRunFiles(const TrainingSetup& setup) {
  const TrainOptions& options = setup.options();
  onnx::Names taken = setup.model().paths();
  taken.insert(taken.end(), {options.data, options.eval_data, setup.task().loss().file});
  for (const std::string& path : {options.out, options.adapter_out, options.log, options.trace}) {
    refuseOverwrite(path, taken);
    taken.push_back(path);
  }
  for (const std::string& path : {options.adapter_out, options.trace}) {
    if (!path.empty()) checkWritable(path);
  }
  RunReports::checkPaths(options, taken);
}

void collectWeights(Session& session, onnx::Model& model, const std::set<std::string>& alsoChanged,
                    const std::string& spillBeside) {
  const StoredTensors& tensors = session.compiler().tensors();
  const bool isRankZero = session.communicator().rank() == 0;
  for (const StoredTensor& tensor : tensors) {
    const StoredTensor& original = originalOf(tensor, tensors);
    if (tensor.role != Role::Trained && tensor.role != Role::Statistic && !alsoChanged.contains(original.name)) {
      continue;
    }
    Tensor value = session.read(original.name, stateType(original), /*receiver=*/0);
    if (!isRankZero) continue;
    value = value.converted(tensor.value.dtype());
    if (!value.allFinite()) {
      reject("training made \"{}\" infinite or NaN as {}, so nothing was written. Try a lower --lr, or --clip-norm.",
             tensor.name, nameOf(value.dtype()));
    }
    onnx::TensorRecord& record = *model.graph.storedTensor(tensor.name);
    record.value = tensor.isTransposedCopy ? value.transposed({1, 0}) : value;
    record.edited = true;
    if (!spillBeside.empty()) onnx::moveToDisk(model, record, spillBeside);
  }
}

TrainResult takeSteps(Trainer& trainer, Session& session, const TrainingSetup& setup, const RunCheckpoints& checkpoints,
                      const cpu::Limits& limits, const Observer& observer) {
  const bool isRankZero = session.communicator().rank() == 0;
  StepLog log(isRankZero ? setup.options().log : "", checkpoints.start().position.step);
  std::optional<RunReports> reports;
  if (isRankZero)
    reports.emplace(setup, checkpoints.start().position.step,
                    trainer.totalSteps() == kUnknownSteps ? 0 : trainer.totalSteps());
  notify(observer, announce(setup, trainer));
  TrainResult result;
  while (!trainer.isDone()) {
    result.last_step = trainer.step();
    log.write(result.last_step);
    if (reports) reports->add(result.last_step);
    checkpoints.saveIfDue(session, trainer);
    if (observer.step) observer.step(result.last_step);
  }
  if (reports) reports->finish();
  const RunState& end = trainer.state();
  result.evaluation = settleWeights(session, setup, end.standings, end.position.step, observer);
  if (setup.options().profile && trainer.timedSteps() > 0) {
    result.profile = profileTables(session.executables(), trainer.timedSteps(), session.compiler().backend(), limits);
  }
  return result;
}

void writeTuned(onnx::Model tuned, const Tuning& tuning, const TrainOptions& options, const Observer& observer) {
  auto [tensors, adaptation, metadata] = tuning;
  if (adaptation) metadata.insert(adaptation->metadata().begin(), adaptation->metadata().end());
  // The adapter goes first, so that a failure to merge does not lose the run.
  if (adaptation && !options.adapter_out.empty())
    adaptation->writeAdapter(tuned, tensors, metadata, options.adapter_out);
  if (options.out.empty()) return;
  if (adaptation) adaptation->mergeInto(tuned, observer);
  onnx::switchToInference(tuned);
  onnx::writeModel(tuned, options.out, metadata);
}

TrainResult train(const TrainOptions& options, const Observer& givenObserver) {
  const Observer observer = onRankZero(givenObserver);
  TrainResult result;
  together([&] {
    TrainingSetup setup(options, observer);
    if (rank() == 0) checkOutputs(setup);
    const RunCheckpoints checkpoints(setup, observer);
    requireAgreement([&] { return describeRun(setup, checkpoints); });
    setup.chooseLayouts();
    fitInMemory(setup, observer);

    onnx::Model tuned = setup.model();
    runReplicas(setup.distribution().mesh.ranks(), options.threads, [&](Communicator& communicator, int threads) {
      const cpu::Limits limits = options.profile ? cpu::measureLimits(threads) : cpu::Limits();
      const RunPadding padding = RunPadding::find(setup, communicator, threads);
      Session session(setup.compiler(communicator.rank(), threads), communicator);
      checkpoints.restore(session);
      Trainer trainer(session, setup, checkpoints.start(), padding);
      TrainResult own =
          takeSteps(trainer, session, setup, checkpoints, limits, onRankZero(observer, communicator.rank()));
      session.keepOnlyWeights();
      // A split model may not fit rank 0's memory.
      const std::string& out = options.out.empty() ? options.adapter_out : options.out;
      collectWeights(session, tuned, {}, setup.distribution().mesh.splitsModel() ? out : "");
      if (communicator.rank() == rank()) result = std::move(own);
    });
    if (rank() == 0)
      writeTuned(std::move(tuned), {setup.tensors(), setup.adaptation(), setup.metadata()}, options, observer);
  });
  return result;
}

}  // namespace onnxfit
