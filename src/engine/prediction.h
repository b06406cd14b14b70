#pragma once

#include "engine/engine.h"

namespace onnxfit {

/// The model's outputs as the file has them, for `onnxfit run`.
NamedTensors computeOutputs(Engine& engine, const ModelInputs& inputs, const ArrayFile& file,
                            const RunOptions& options);

/// Any tensors, in inference mode. If they have a row for each example, they are computed in batches.
NamedTensors predict(Engine& engine, const ArrayFile& file, const onnx::Names& tensors);

/// Rejects a model with collectives of its own, whose replicas cannot compute one result together.
void requireOneResult(const StepPlan& plan);

}  // namespace onnxfit
