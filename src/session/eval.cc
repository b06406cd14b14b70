// The `eval` command.
#include <utility>

#include "comm/launch.h"
#include "onnx/reader.h"
#include "session/job.h"
#include "session/precision.h"
#include "session/provenance.h"
#include "session/task.h"

namespace onnxfit {

Evaluation evaluate(const EvalOptions& options, const Observer& observer) {
  Evaluation result;
  together([&] {
    const Distribution distribution(options);
    const CommonOptions machine = withUsablePrecision(options, onRankZero(observer));
    const onnx::Model model = onnx::readModel(options.model);
    const Task task(model, options, distribution.replicas(), onRankZero(observer));
    const StoredTensors tensors = frozenWeights(model, {task.lossTensor()});
    ArrayFile file = ArrayFile::read(options.data);
    Provenance::of(model).requireSameMeaning(Provenance::of(file, options));
    const Dataset data = task.load(std::exchange(file, {}), tensors);
    requireAgreement([&] { return withFiles(describe(options), model, data.arrays()); });
    runReplicas(distribution.replicas(), options.threads, [&](Communicator& communicator, int threads) {
      Session session({model, tensors, machine, threads, distribution.seenFrom(communicator.rank())}, communicator);
      Batcher batcher = task.batcher(/*isCoupled=*/task.loss().kind == LossSpec::Kind::Output);
      batcher.replica = communicator.rank();
      const Padding padding = task.confirmPadding(session, task.findPadding(data), data, {onnx::Mode::Inference});
      const Evaluation own = task.evaluate(session, batcher, data, padding);
      if (communicator.rank() == rank()) result = own;
    });
  });
  return result;
}

}  // namespace onnxfit
