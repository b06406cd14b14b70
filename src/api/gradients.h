#pragma once

#include "session/setup.h"

namespace onnxfit {

/// The gradients of the mean loss over all of `data`, with respect to weights and inputs. It changes no State.
NamedTensors measureGradients(Session& session, const TrainingSetup& setup, Dataset data, const onnx::Names& names,
                              const RandomStream& random);

}  // namespace onnxfit
