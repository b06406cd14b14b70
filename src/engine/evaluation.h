#pragma once

#include "engine/engine.h"

namespace onnxfit {

/// Makes a loader check its arrays against a module that has a loss.
void checkAgainst(const Engine& engine, const std::shared_ptr<const Module>& module, Loader& data);
/// The same, and rejects data whose classes or columns are not those that the model was trained on.
void checkForEvaluation(const Engine& engine, const std::shared_ptr<const Module>& module, Loader& data);

/// One pass in inference mode. Each batch is taken in micro-batches, as in training, so as to need no more memory.
Evaluation evaluate(Engine& engine, Loader& data);
Evaluation evaluate(Engine& engine, const Selection& examples);
/// The loss's terms as vectors, by the names in train/metrics.h. The plan must not balance its replicas.
NamedTensors evaluateEach(Engine& engine, Loader& data);

}  // namespace onnxfit
