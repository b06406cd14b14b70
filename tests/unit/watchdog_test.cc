#include <gmock/gmock.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "comm/launch.h"

namespace onnxfit::test {
namespace {

using namespace std::chrono_literals;

/// The alarms that three replicas raise while replica 1 does this and the others wait for it.
std::vector<std::string> alarmsWhile(const std::function<void(const std::atomic<int>& alarms)>& work) {
  std::mutex mutex;
  std::vector<std::string> messages;
  std::atomic<int> alarms = 0;
  const auto onStall = [&](const std::string& message) {
    const std::lock_guard lock(mutex);
    messages.push_back(message);
    ++alarms;
    alarms.notify_all();
  };
  const auto run = [&](Communicator& communicator, int /*threads*/) {
    if (communicator.rank() == 1) work(alarms);
    EXPECT_EQ(communicator.greatest(-communicator.rank()), 0);
  };
  runReplicas(3, 0, run, {0.6, onStall});
  return messages;
}

TEST(Watchdog, LeavesAloneAReplicaThatWorksAndThoseThatWait) {
  const auto work = [](const std::atomic<int>& /*alarms*/) {
    for (const auto end = std::chrono::steady_clock::now() + 1200ms; std::chrono::steady_clock::now() < end;) {
      std::this_thread::sleep_for(10ms);
    }
  };
  EXPECT_THAT(alarmsWhile(work), testing::IsEmpty());
}

TEST(Watchdog, TellsAllOfAReplicaThatIsBlocked) {
  const auto block = [](const std::atomic<int>& alarms) {
    for (int seen = alarms; seen < 3; seen = alarms) alarms.wait(seen);
  };
  EXPECT_THAT(alarmsWhile(block), testing::Each(testing::StartsWith("rank 1 has shown no sign of life for 0.6 s")));
}

}  // namespace
}  // namespace onnxfit::test
