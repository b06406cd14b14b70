// Each thread of a block is a fiber. A warp runs as far ahead of the others as its barriers let it, so a missing
// __syncthreads gives wrong numbers.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "intrinsics.h"
#include "mock.h"

ThreadIndex threadIdx, blockIdx;

namespace mock {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

enum class Stop { Finished, AtShuffle, AtBarrier };

struct Fiber {
  jmp_buf place;
  std::unique_ptr<char[]> stack;
  Stop stop;
  uint64_t offered;
};

std::array<Fiber, kMostThreads> fibers;
jmp_buf scheduler;
const std::function<void()>* kernel;

void yield(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  if (_setjmp(fibers[threadIdx.x].place) == 0) _longjmp(scheduler, 1);
}

void runFiber() {
  for (;;) {
    (*kernel)();
    yield(Stop::Finished);
  }
}

// Unlike swapcontext, the jumps make no system call.
[[gnu::noinline]] Stop resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler) != 0) return fibers[threadIdx.x].stop;
  Fiber& fiber = fibers[threadIdx.x];
  if (fiber.stack) _longjmp(fiber.place, 1);
  fiber.stack.reset(new char[kStackBytes]);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
  makecontext(&start, runFiber, 0);
  setcontext(&start);
  std::abort();
}

Stop runWarp(unsigned first, unsigned end) {
  for (;;) {
    const Stop stop = resume(first);
    for (unsigned lane = first + 1; lane < end; ++lane) require(resume(lane) == stop, "a warp's threads stop together");
    if (stop != Stop::AtShuffle) return stop;
    require(end - first == kWarp, "a shuffle has a whole warp");
  }
}

}  // namespace

void playGrid(unsigned blocks, unsigned threads, const std::function<void()>& thread) {
  require(threads <= kMostThreads, "a block has at most 1024 threads");
  kernel = &thread;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    for (Stop stop = Stop::AtBarrier; stop != Stop::Finished;) {
      stop = runWarp(0, std::min(threads, kWarp));
      for (unsigned first = kWarp; first < threads; first += kWarp) {
        require(runWarp(first, std::min(threads, first + kWarp)) == stop, "all threads of a block reach a barrier");
      }
    }
  }
}

}  // namespace mock

void __syncthreads() { mock::yield(mock::Stop::AtBarrier); }

void exchangeInWarp(void* value, int bytes, int distance) {
  std::memcpy(&mock::fibers[threadIdx.x].offered, value, bytes);
  mock::yield(mock::Stop::AtShuffle);
  std::memcpy(value, &mock::fibers[threadIdx.x ^ distance].offered, bytes);
  mock::yield(mock::Stop::AtShuffle);
}
