#include "backends/cpu/limits.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <vector>

#include "backends/cpu/simd/tiles.h"
#include "backends/cpu/threads.h"

namespace onnxfit::cpu {
namespace {

/// Each task returns the amount of its work. The best of a few rounds is the one that was least disturbed.
template <class Task>
double bestRate(int64_t tasks, const Task& task) {
  using Clock = std::chrono::steady_clock;
  constexpr int kRounds = 4;
  std::vector<int64_t> amounts(tasks);
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    const Clock::time_point start = Clock::now();
    parallelTasks(tasks, [&](int64_t which, int /*thread*/) { amounts[which] = task(which); });
    const std::chrono::duration<double> seconds = Clock::now() - start;
    best = std::max(best, static_cast<double>(tasks * amounts[0]) / seconds.count());
  }
  return best;
}

}  // namespace

Limits measureLimits(int threads) {
  constexpr int64_t kSpins = 100'000;
  constexpr int64_t kBlockBytes = 256 << 10;
  const ThreadCountScope scope(threads);

  // More cores come with more cache to outgrow.
  const int64_t blocks = std::max(128, 16 * threads);
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(2 * blocks * kBlockBytes);
  const auto block = [&](int64_t which) { return memory.get() + which * kBlockBytes; };
  parallelTasks(blocks, [&](int64_t which, int /*thread*/) { std::fill_n(block(which), kBlockBytes, std::byte{1}); });
  const auto copy = [&](int64_t which) {
    std::copy_n(block(which), kBlockBytes, block(blocks + which));
    return 2 * kBlockBytes;
  };
  const auto spin = [](int64_t /*which*/) { return tileRoutines().spin(kSpins); };
  return {bestRate(int64_t{8} * threads, spin), bestRate(blocks, copy)};
}

}  // namespace onnxfit::cpu
