#include "backends/cpu/threads.h"

#include <algorithm>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace onnxfit::cpu {
namespace {

struct Threading {
  int threads = 1;
  Pool pool = Pool::Own;
};

Threading& threading() {
  thread_local Threading current;
  return current;
}

#ifdef _OPENMP
void runOnOpenMp(int64_t count, TaskFunction run, const void* context) {
  const bool flushes = flushesDenormals();
#pragma omp parallel
  {
    // Other libraries use these threads too.
    const bool flushed = flushesDenormals();
    flushDenormals(flushes);
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < count; ++task) run(context, task, omp_get_thread_num());
    flushDenormals(flushed);
  }
}
#endif

}  // namespace

ThreadCountScope::ThreadCountScope(int threads, Pool pool)
    : previousThreads_(threading().threads), previousPool_(threading().pool) {
  threading() = {threads, pool};
#ifdef _OPENMP
  if (pool == Pool::Own) return;
  previousOfOpenMp_ = omp_get_max_threads();
  omp_set_num_threads(threads);
#endif
}

ThreadCountScope::~ThreadCountScope() {
  threading() = {previousThreads_, previousPool_};
#ifdef _OPENMP
  if (previousOfOpenMp_ > 0) omp_set_num_threads(previousOfOpenMp_);
#endif
}

Pool currentPool() { return threading().pool; }

void runTasks(int64_t count, TaskFunction run, const void* context) {
  const Threading current = threading();
  if (count <= 1 || current.threads == 1) {
    for (int64_t task = 0; task < count; ++task) run(context, task, 0);
    return;
  }
#ifdef _OPENMP
  if (current.pool == Pool::OpenMp) return runOnOpenMp(count, run, context);
#endif
  runOnWorkers(current.threads, count, run, context);
}

Partition::Partition(int64_t items, int64_t elementsPerItem, int threads) : items_(items) {
  constexpr int64_t kSmallestTask = 16384;
  constexpr int64_t kTasksPerThread = 8;
  const int64_t most = std::min(items, threads == 1 ? 1 : threads * kTasksPerThread);
  tasks_ = std::max<int64_t>(std::min(items * elementsPerItem / kSmallestTask, most), 1);
}

}  // namespace onnxfit::cpu
