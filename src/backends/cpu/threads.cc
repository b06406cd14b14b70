#include "backends/cpu/threads.h"

#include <omp.h>
#include <sched.h>

#include <algorithm>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace onnxfit::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // Flush-to-zero and denormals-are-zero.
uint64_t floatControl() { return _mm_getcsr(); }
void setFloatControl(uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t floatControl() {
  uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void setFloatControl(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t floatControl() { return 0; }
void setFloatControl(uint64_t /*bits*/) {}
#endif

/// Linux at times leaves two threads of the pool on one core for many seconds, while another core idles. A thread that
/// finds itself on the first thread's core moves itself off, and is then free to go anywhere again.
void leaveCore(int core) {
  cpu_set_t allowed;
  if (core < 0 || sched_getcpu() != core || sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof(others), &others) == 0) sched_setaffinity(0, sizeof(allowed), &allowed);
}

}  // namespace

void spreadThreads() noexcept {
  const int core = sched_getcpu();
#pragma omp parallel
  if (omp_get_thread_num() != 0) leaveCore(core);
}

ThreadCountScope::ThreadCountScope(int threads) : previous_(omp_get_max_threads()) { omp_set_num_threads(threads); }
ThreadCountScope::~ThreadCountScope() { omp_set_num_threads(previous_); }

void flushDenormals(bool on) noexcept {
#pragma omp parallel
  {
    // The pool may have made this thread since `on` was last true, so only the flush bits are ever restored.
    thread_local uint64_t previous = 0;
    if (on) previous = floatControl() & kFlushBits;
    setFloatControl((floatControl() & ~kFlushBits) | (on ? kFlushBits : previous));
  }
}

void runTasks(int64_t count, void (*run)(const void* context, int64_t task, int thread), const void* context) {
  if (count == 1 || omp_get_max_threads() == 1) {
    for (int64_t task = 0; task < count; ++task) run(context, task, 0);
    return;
  }
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = 0; task < count; ++task) run(context, task, omp_get_thread_num());
}

Partition::Partition(int64_t items, int64_t elementsPerItem, int threads) : items_(items) {
  constexpr int64_t kSmallestTask = 16384;
  constexpr int64_t kTasksPerThread = 8;
  const int64_t most = std::min(items, threads == 1 ? 1 : threads * kTasksPerThread);
  tasks_ = std::max<int64_t>(std::min(items * elementsPerItem / kSmallestTask, most), 1);
}

}  // namespace onnxfit::cpu
