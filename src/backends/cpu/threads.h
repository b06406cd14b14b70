// How kernels share their work among threads.
#pragma once

#include <cstdint>

#include "base/workers.h"

namespace onnxfit::cpu {

/// A step that calls oneDNN runs all its tasks on OpenMP's threads, since two pools would spin on each other's cores.
enum class Pool { Own, OpenMp };

/// Sets the threads that take the calling thread's tasks, and restores them.
class ThreadCountScope {
 public:
  explicit ThreadCountScope(int threads, Pool pool = Pool::Own);
  ThreadCountScope(const ThreadCountScope&) = delete;
  ThreadCountScope& operator=(const ThreadCountScope&) = delete;
  ~ThreadCountScope();

 private:
  int previousThreads_;
  Pool previousPool_;
  [[maybe_unused]] int previousOfOpenMp_ = 0;
};

Pool currentPool();

void runTasks(int64_t count, TaskFunction run, const void* context);

/// Calls `body(task, thread)` for each task. Threads take tasks as they become free, so a result must depend on the
/// task alone. `body` must not throw.
template <class Body>
void parallelTasks(int64_t count, const Body& body) {
  runTasks(
      count, [](const void* context, int64_t task, int thread) { (*static_cast<const Body*>(context))(task, thread); },
      &body);
}

/// A range of items cut into tasks: several for each thread, so that one slow core does not hold up the rest, but
/// none so small that starting it costs more than it saves.
class Partition {
 public:
  Partition() = default;
  Partition(int64_t items, int64_t elementsPerItem, int threads);

  Partition withAtMost(int64_t tasks) const {
    Partition fewer = *this;
    fewer.tasks_ = tasks < tasks_ ? tasks : tasks_;
    return fewer;
  }

  int64_t tasks() const { return tasks_; }
  int64_t begin(int64_t task) const { return items_ * task / tasks_; }
  int64_t end(int64_t task) const { return begin(task + 1); }

  /// Calls `body(item)` for every item, in parallel.
  template <class Body>
  void forEach(const Body& body) const {
    parallelTasks(tasks_, [&](int64_t task, int /*thread*/) {
      for (int64_t item = begin(task), last = end(task); item < last; ++item) body(item);
    });
  }

 private:
  int64_t items_ = 0;
  int64_t tasks_ = 1;
};

}  // namespace onnxfit::cpu
