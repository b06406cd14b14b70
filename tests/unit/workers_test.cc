#include "base/workers.h"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

namespace onnxfit::test {
namespace {

template <class Body>
void shareTasks(int threads, int64_t tasks, const Body& body) {
  const auto run = [](const void* context, int64_t task, int thread) {
    (*static_cast<const Body*>(context))(task, thread);
  };
  runOnWorkers(threads, tasks, run, &body);
}

TEST(Workers, RunEachTaskOnceOnTheThreadsAskedForEvenAfterSleep) {
  for (int round = 0; round < 400; ++round) {
    const int threads = 1 + round * 7 % 5;
    std::vector<int> counts(1 + round % 23);
    shareTasks(threads, std::ssize(counts),
               [&](int64_t task, int thread) { counts[task] += thread < threads ? 1 : 9; });
    ASSERT_EQ(counts, std::vector<int>(counts.size(), 1));
    if (round % 100 == 50) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    if (round == 200) endWorkers();
  }
}

TEST(Workers, AStalledThreadKeepsOnlyTheTaskThatItHas) {
  std::atomic<int> done = 0;
  shareTasks(2, 50, [&](int64_t task, int /*thread*/) {
    while (task == 0 && done < 49) std::this_thread::yield();
    ++done;
  });
  EXPECT_EQ(done, 50);
}

}  // namespace
}  // namespace onnxfit::test
