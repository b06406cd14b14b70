#include "engine/other_weights.h"

#include "comm/job.h"

namespace onnxfit {

void withOtherWeights(Engine& engine, const OtherWeights& others, const std::function<void()>& work) {
  // A weight that has not changed needs no copy, since the module has it.
  onnx::Names changed;
  std::vector<const StoredTensor*> unchanged;
  for (const StoredTensor& tensor : engine.module().tensors) {
    if (others.contains(tensor.name))
      engine.hasChanged(tensor) ? changed.push_back(tensor.name) : unchanged.push_back(&tensor);
  }
  std::vector<NamedTensors> own(engine.plan().mesh().ranks());
  engine.onEachRank([&](Rank& rank) { own[rank.communicator().rank()] = rank.snapshot(changed); });
  const std::exception_ptr fault = faultOf([&] {
    engine.onEachRank([&](Rank& rank) {
      for (const auto& [name, valueOn] : others)
        rank.write(name, valueOn(rank).converted(rank.plan().states.at(name).type.dtype));
    });
    work();
  });
  engine.onEachRank([&](Rank& rank) {
    rank.rollBack(own[rank.communicator().rank()]);
    for (const StoredTensor* tensor : unchanged) rank.load(*tensor);
  });
  if (fault) std::rethrow_exception(fault);
}

}  // namespace onnxfit
