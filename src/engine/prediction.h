#pragma once

#include "engine/engine.h"

namespace onnxfit {

/// Some tensors as the file has them, for `onnxfit run`.
NamedTensors computeOutputs(Engine& engine, const onnx::Names& tensors, const ArrayFile& file,
                            const RunOptions& options);

/// Any tensors, in inference mode. They are computed in batches where that gives the same result.
NamedTensors predict(Engine& engine, const ArrayFile& file, const onnx::Names& tensors);

/// Rejects a model with collectives of its own, whose replicas cannot compute one result together.
void requireOneResult(const StepPlan& plan);

}  // namespace onnxfit
