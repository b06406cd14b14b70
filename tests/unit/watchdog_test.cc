#include "comm/watchdog.h"

#include <gmock/gmock.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "comm/in_process.h"
#include "replicas.h"

namespace onnxfit::test {
namespace {

using namespace std::chrono_literals;

class Alarms {
 public:
  Timeout after(double seconds) {
    const auto record = [this](const std::string& message) {
      const std::lock_guard lock(mutex_);
      messages_.push_back(message);
      bell_.notify_all();
    };
    return {seconds, record};
  }

  /// Shows no life meanwhile. It gives up in the end, so that a lost alarm fails a test instead of hanging it.
  void await(size_t count) {
    std::unique_lock lock(mutex_);
    bell_.wait_for(lock, 20s, [&] { return messages_.size() >= count; });
  }

  const std::vector<std::string>& messages() const { return messages_; }

 private:
  std::mutex mutex_;
  std::condition_variable bell_;
  std::vector<std::string> messages_;
};

/// The alarms that three replicas raise while replica 1 does this and the others wait for it.
std::vector<std::string> alarmsWhile(const std::function<void(Alarms&)>& work) {
  Alarms alarms;
  const auto run = [&](Communicator& communicator, int /*threads*/) {
    if (communicator.rank() == 1) work(alarms);
    EXPECT_EQ(communicator.greatest(-communicator.rank()), 0);
  };
  runReplicas(3, 0, run, alarms.after(0.6));
  return alarms.messages();
}

auto threeThatStartWith(const std::string& words) {
  return testing::AllOf(testing::SizeIs(3), testing::Each(testing::StartsWith(words)));
}

TEST(Watchdog, LeavesAloneAReplicaThatWorksAndThoseThatWait) {
  const auto work = [](Alarms& /*alarms*/) {
    for (const auto end = std::chrono::steady_clock::now() + 1200ms; std::chrono::steady_clock::now() < end;) {
      std::this_thread::sleep_for(10ms);
    }
  };
  EXPECT_THAT(alarmsWhile(work), testing::IsEmpty());
}

TEST(Watchdog, TellsAllOfAReplicaThatIsBlocked) {
  if (!ONNXFIT_LINUX) GTEST_SKIP() << "POSIX cannot tell a blocked thread from one that waits for a core or a disk";
  EXPECT_THAT(alarmsWhile([](Alarms& alarms) { alarms.await(3); }),
              threeThatStartWith("rank 1 has shown no sign of life for 0.6 s"));
}

// Each replica starts to listen only once the one before it has raised the alarm. Only the first can time out.
TEST(Watchdog, PassesOnAnAlarmThatFindsAHeartbeatStillUnderWay) {
  Alarms alarms;
  const auto transports = connectInProcess(3);
  std::vector<std::jthread> replicas(transports.size());
  for (size_t rank = 0; rank < replicas.size(); ++rank) {
    replicas[rank] = std::jthread([&, rank] {
      alarms.await(rank);
      const Watchdog watchdog(*transports[rank], alarms.after(rank == 0 ? 0.3 : 0));
      alarms.await(rank + 1);
    });
  }
  replicas.clear();
  EXPECT_THAT(alarms.messages(), threeThatStartWith("rank 2 has shown no sign of life"));
}

}  // namespace
}  // namespace onnxfit::test
