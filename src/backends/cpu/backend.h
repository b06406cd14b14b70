#pragma once

#include "runtime/backend.h"

namespace onnxfit {

/// `threads` of 0 means every core that the process may use.
std::unique_ptr<Backend> makeCpuBackend(int threads, bool activationsFollowReaders = true);

}  // namespace onnxfit
