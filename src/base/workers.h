// Each thread that has tasks to share keeps a pool of workers for them.
#pragma once

#include <cstdint>

namespace onnxfit {

using TaskFunction = void (*)(const void* context, int64_t task, int thread);

/// Runs the tasks on up to `threads` threads, of which the caller is number 0. It never waits for a worker that has not
/// taken a task, so cores that are busy with other programs cost little. The workers take on its floating-point mode.
void runOnWorkers(int threads, int64_t tasks, TaskFunction run, const void* context);

/// Ends the calling thread's workers. Its next tasks make new ones.
void endWorkers();

/// Whether the calling thread treats denormal numbers as zero.
bool flushesDenormals() noexcept;
void flushDenormals(bool on) noexcept;

}  // namespace onnxfit
