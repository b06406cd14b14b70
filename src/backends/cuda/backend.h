#pragma once

#include "runtime/backend.h"

namespace onnxfit {

/// This rank's NVIDIA GPU. Rejects a machine that cannot offer one, and says what it lacks. Fused attention
/// goes in parts whose scores need at most `mostAttentionBytes` of scratch memory.
std::unique_ptr<Backend> makeCudaBackend(bool activationsFollowReaders = true, int64_t mostAttentionBytes = 1 << 30);

}  // namespace onnxfit
