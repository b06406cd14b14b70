#include "base/workers.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "base/system.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace onnxfit {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // Flush-to-zero and denormals-are-zero.
uint64_t floatControl() { return _mm_getcsr(); }
void setFloatControl(uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t floatControl() {
  uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void setFloatControl(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
void relax() { asm volatile("yield"); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t floatControl() { return 0; }
void setFloatControl(uint64_t /*bits*/) {}
void relax() {}
#endif

/// Where one thread waits for a condition that others bring about.
class Waiter {
 public:
  /// Waking from sleep takes longer than most waits. So it spins at first, and then polls while yielding its core to
  /// anyone who wants it.
  template <class Condition>
  void waitUntil(const Condition& holds) {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::microseconds kSpinning(30);
    constexpr std::chrono::microseconds kPolling(1500);
    for (const Clock::time_point start = Clock::now(); !holds();) {
      const Clock::duration waited = Clock::now() - start;
      if (waited > kPolling) return sleepUntil(holds);
      if (waited > kSpinning) std::this_thread::yield();
      // Pausing leaves a core's units to its other hyperthread.
      for (int i = 0; i < (waited > kSpinning ? 256 : 8) && !holds(); ++i) relax();
    }
  }

  /// To be called once the condition holds.
  void wake() {
    if (!isAsleep_) return;
    const std::lock_guard lock(mutex_);
    signal_.notify_one();
  }

 private:
  template <class Condition>
  void sleepUntil(const Condition& holds) {
    std::unique_lock lock(mutex_);
    isAsleep_ = true;
    signal_.wait(lock, holds);
    isAsleep_ = false;
  }

  std::atomic<bool> isAsleep_ = false;
  std::mutex mutex_;
  std::condition_variable signal_;
};

/// The tasks that one thread takes first. Successive kernels then give it the same part of their tensors, which is
/// still in its own cache. Others that have run out take from the far end.
class alignas(64) Share {
 public:
  void reset(int64_t first, int64_t end) { left_.store({static_cast<uint32_t>(first), static_cast<uint32_t>(end)}); }

  /// -1 if none is left.
  int64_t take(bool isOwner) {
    for (Range left = left_; left.first < left.end;) {
      if (left_.compare_exchange_weak(left,
                                      isOwner ? Range{left.first + 1, left.end} : Range{left.first, left.end - 1}))
        return isOwner ? left.first : left.end - 1;
    }
    return -1;
  }

 private:
  struct alignas(8) Range {
    uint32_t first;
    uint32_t end;
  };

  std::atomic<Range> left_;
};

class WorkerPool {
 public:
  WorkerPool() = default;
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;

  ~WorkerPool() {
    isEnding_ = true;
    for (Worker& worker : workers_) worker.waiter.wake();
    for (Worker& worker : workers_) worker.thread.join();
  }

  void run(int threads, int64_t tasks, TaskFunction function, const void* context) {
    if (threads > std::ssize(shares_)) grow(threads);
    const int64_t wanted = std::min<int64_t>(threads, tasks);
    job_ = {function, context, wanted, flushesDenormals(), currentCore()};
    for (int64_t i = 0; i < wanted; ++i) shares_[i].reset(tasks * i / wanted, tasks * (i + 1) / wanted);
    unfinished_ = tasks;
    ticket_ = wanted << kTaskBits | tasks;
    auto worker = workers_.begin();
    for (int64_t i = 1; i < wanted && worker != workers_.end(); ++i, ++worker) worker->waiter.wake();
    takeTasks(0);
    caller_.waitUntil([&] { return unfinished_ == 0; });
  }

 private:
  /// A ticket has the number of threads that may help, and below that the number of tasks that nobody has taken.
  static constexpr int kTaskBits = 32;
  static constexpr int64_t kTaskMask = (int64_t{1} << kTaskBits) - 1;

  struct Job {
    TaskFunction function;
    const void* context;
    int64_t shares;
    bool flushesDenormals;
    int callersCore;
  };

  struct Worker {
    Waiter waiter;
    std::thread thread;
  };

  static bool offersTask(int64_t ticket, int thread) {
    return (ticket & kTaskMask) > 0 && thread < ticket >> kTaskBits;
  }

  void grow(int threads) {
    shares_ = std::vector<Share>(threads);
    for (int thread = static_cast<int>(workers_.size()) + 1; thread < threads; ++thread) {
      Worker& worker = workers_.emplace_back();
      try {
        worker.thread = std::thread([this, &worker, thread] { serve(worker.waiter, thread); });
      } catch (const std::system_error&) {
        return workers_.pop_back();  // Fewer threads give the same result.
      }
    }
  }

  void serve(Waiter& waiter, int thread) {
    while (!isEnding_) {
      waiter.waitUntil([&] { return isEnding_ || offersTask(ticket_, thread); });
      takeTasks(thread);
    }
  }

  void takeTasks(int thread) {
    for (int64_t ticket = ticket_; offersTask(ticket, thread);) {
      if (!ticket_.compare_exchange_weak(ticket, ticket - 1)) continue;
      // The job cannot end before this task does, so it is safe to read now.
      if (thread > 0) {
        flushDenormals(job_.flushesDenormals);
        // Linux at times leaves two busy threads on one core for many seconds, while another core idles.
        leaveCore(job_.callersCore);
      }
      // The ticket has reserved a task, so some share still has one.
      int64_t task = shares_[thread].take(/*isOwner=*/true);
      for (int64_t i = 1; task < 0; ++i) task = shares_[(thread + i) % job_.shares].take(/*isOwner=*/false);
      job_.function(job_.context, task, thread);
      if (--unfinished_ == 0 && thread > 0) caller_.wake();
      ticket = ticket_;
    }
  }

  alignas(64) std::atomic<int64_t> ticket_ = 0;
  Job job_{};
  std::atomic<bool> isEnding_ = false;
  std::vector<Share> shares_;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  Waiter caller_;
  std::list<Worker> workers_;
};

std::unique_ptr<WorkerPool>& ownPool() {
  thread_local std::unique_ptr<WorkerPool> pool;
  return pool;
}

}  // namespace

void runOnWorkers(int threads, int64_t tasks, TaskFunction run, const void* context) {
  std::unique_ptr<WorkerPool>& pool = ownPool();
  if (!pool) pool = std::make_unique<WorkerPool>();
  pool->run(threads, tasks, run, context);
}

void endWorkers() { ownPool().reset(); }

bool flushesDenormals() noexcept { return (floatControl() & kFlushBits) != 0; }

void flushDenormals(bool on) noexcept {
  if (on != flushesDenormals()) setFloatControl((floatControl() & ~kFlushBits) | (on ? kFlushBits : 0));
}

}  // namespace onnxfit
