#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "base/system.h"
#include "comm/timeout.h"
#include "comm/transport.h"

namespace onnxfit {

/// Finds a replica that has died or stalled, however long the others' real work takes. The replicas form a ring. Each
/// has a thread that sends a heartbeat to the next for as long as the replica's own thread shows life, and that raises
/// an alarm if none comes from the previous one within the timeout. An alarm travels on round the ring.
class Watchdog {
 public:
  /// Watches over the calling thread. Every replica must make one at the same point, and destroy it at the same point.
  Watchdog(Transport& transport, Timeout timeout);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  /// Exchanges farewells with both neighbours, so that no message stays in flight.
  ~Watchdog();

 private:
  void watch() noexcept;
  /// Sleeps until the next heartbeat is due, and tells whether the watch is to end.
  bool rest();
  /// Tells whether the previous replica has sent anything since the last call.
  bool listen();
  /// Sends `word`, unless the last one is still in flight. An alarm that has had to wait is sent in its place.
  void say(int64_t word);
  void raiseAlarm(int64_t stalled);

  Transport& transport_;
  Timeout timeout_;
  std::function<bool()> showsLife_ = lifeSignsOfThisThread();
  int64_t previous_;
  std::unique_ptr<Message> tell_;
  std::unique_ptr<Message> hear_;
  int64_t said_ = 0;
  int64_t heard_ = 0;
  std::byte* saidPiece_ = reinterpret_cast<std::byte*>(&said_);
  std::byte* heardPiece_ = reinterpret_cast<std::byte*>(&heard_);
  bool previousHasLeft_ = false;
  bool hasRaisedAlarm_ = false;
  std::optional<int64_t> untoldAlarm_;

  std::mutex mutex_;
  std::condition_variable bell_;
  bool isEnding_ = false;
  std::thread thread_;
};

}  // namespace onnxfit
