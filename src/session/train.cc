// The `train` command.
#include <algorithm>

#include "base/error.h"
#include "comm/launch.h"
#include "onnx/editor.h"
#include "onnx/writer.h"
#include "session/commands.h"
#include "session/delivery.h"
#include "session/footprint.h"
#include "session/job.h"
#include "session/run_reports.h"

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

void tryToSpill(onnx::Model& model, onnx::TensorRecord& record, const std::string& beside) {
  try {
    onnx::moveToDisk(model, record, beside);
  } catch (const Error&) {
    // It stays in memory, from where it can still be written to another disk.
  }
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
    if (!spillBeside.empty()) tryToSpill(model, record, spillBeside);
  }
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
  RunEnd end;
  runJob(options, givenObserver, [&] {
    TrainingSetup setup(options, observer);
    if (rank() == 0) checkOutputs(setup);
    const RunCheckpoints checkpoints(setup, observer);
    requireAgreement([&] { return describeRun(setup, checkpoints); });
    setup.chooseLayouts();
    fitInMemory(setup, observer);
    requireRoomForRun(setup, checkpoints.start());

    onnx::Model tuned = setup.model();
    const auto trainReplica = [&](Communicator& communicator, int threads) {
      const cpu::Limits limits = options.profile ? cpu::measureLimits(threads) : cpu::Limits();
      const RunPadding padding = RunPadding::find(setup, communicator, threads);
      Session session(setup.compiler(communicator.rank(), threads), communicator);
      checkpoints.restore(session);
      Trainer trainer(session, setup, checkpoints.start(), padding);
      const bool speaksForProcess = communicator.rank() == rank();
      Observer ownObserver = onRankZero(observer, communicator.rank());
      if (speaksForProcess) ownObserver.stop = givenObserver.stop;
      const RunEnd own = takeSteps(trainer, session, setup, checkpoints, limits, ownObserver);
      if (speaksForProcess) end = own;
      if (!own.isComplete && !own.checkpoint.empty()) return;
      session.keepOnlyWeights();
      // A split model may not fit rank 0's memory.
      collectWeights(session, tuned, {}, setup.distribution().mesh.splitsModel() ? mainOutputOf(options) : "");
    };
    runReplicas(setup.distribution().mesh.ranks(), options.threads, trainReplica, timeoutOf(options, givenObserver));
    if (rank() != 0) return;
    const Tuning tuning{setup.tensors(), setup.adaptation(), setup.metadata()};
    const auto write = [&](const TrainOptions& paths) { writeTuned(tuned, tuning, paths, observer); };
    deliver(end, options, write, observer);
  });
  return end.result;
}

}  // namespace onnxfit
