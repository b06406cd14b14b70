#pragma once

#include "runtime/backend.h"

namespace onnxfit {

/// This rank's NVIDIA GPU. Rejects a machine that cannot offer one, and says what it lacks.
std::unique_ptr<Backend> makeCudaBackend(bool activationsFollowReaders = true);

}  // namespace onnxfit
