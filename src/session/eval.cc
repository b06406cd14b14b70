// The `eval` command.
#include <utility>

#include "base/error.h"
#include "comm/launch.h"
#include "session/adaptation.h"
#include "session/job.h"
#include "session/precision.h"
#include "session/provenance.h"
#include "session/task.h"

namespace onnxfit {

Evaluation evaluate(const EvalOptions& options, const Observer& observer) {
  Evaluation result;
  runJob(options, observer, [&] {
    const Distribution distribution(options);
    const CommonOptions machine = withUsablePrecision(options, onRankZero(observer));
    const onnx::Model model = readAdaptedModel(options);
    const Task task(model, options, distribution.replicas(), onRankZero(observer));
    if (options.pool != EvalOptions().pool && task.loss().kind != LossSpec::Kind::Contrastive) {
      reject("--pool must be used with --loss contrastive");
    }
    const StoredTensors tensors = frozenWeights(model, task.lossTensors());
    ArrayFile file = ArrayFile::read(options.data);
    Provenance::of(model).requireSameMeaning(Provenance::of(file, options));
    const Dataset data = task.load(std::exchange(file, {}), tensors);
    requireAgreement([&] { return withFiles(describe(options), model, data.arrays()); });
    const auto evaluateReplica = [&](Communicator& communicator, int threads) {
      Session session({model, tensors, machine, threads, distribution.seenFrom(communicator.rank())}, communicator);
      Batcher batcher = task.batcher(/*isCoupled=*/task.loss().isUsersOwn());
      batcher.replica = communicator.rank();
      const Padding padding = task.confirmPadding(session, task.findPadding(data), data, {onnx::Mode::Inference});
      const Evaluation own = task.evaluate(session, batcher, data, padding);
      if (communicator.rank() == rank()) result = own;
    };
    runReplicas(distribution.replicas(), options.threads, evaluateReplica, timeoutOf(options, observer));
  });
  return result;
}

}  // namespace onnxfit
