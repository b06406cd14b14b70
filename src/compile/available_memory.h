// Whether the machines can give a job the memory that it is about to take. Linux would promise it, and kill the job
// later.
#pragma once

#include "base/system.h"
#include "runtime/backend.h"

namespace onnxfit {

bool usesHostMemory(const Backend& backend);

/// If every process of the job takes so many more bytes: a clause on the first pool that runs short, or else nothing.
/// Every process calls this with its own pools and need, and gets the same answer.
std::string findShortage(const std::vector<MemoryPool>& pools, int64_t bytes);

/// Rejects a batch whose arena does not fit, even if no other rank takes any more.
void requireMemoryForBatch(const Backend& backend, int64_t arenaBytes);

}  // namespace onnxfit
