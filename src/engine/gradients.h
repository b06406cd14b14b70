#pragma once

#include "engine/engine.h"

namespace onnxfit {

/// The gradients of the next step's loss on all of a loader's examples, with respect to weights and inputs. It changes
/// no State. All ranks must be in this process.
NamedTensors measureGradients(Engine& engine, Loader& data, const onnx::Names& names);

}  // namespace onnxfit
