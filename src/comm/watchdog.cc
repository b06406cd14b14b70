#include "comm/watchdog.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace onnxfit {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr Seconds kHeartbeat{0.1};
constexpr Seconds kPauseWhileEnding{1e-4};
constexpr uint64_t kTag = tagFor(Traffic::Heartbeat, 0);
constexpr std::array<int64_t, 1> kPieces = {sizeof(int64_t)};

// The words that watchdogs send. Any other word is an alarm: the rank of a replica that has stalled.
constexpr int64_t kAlive = -1;
constexpr int64_t kFarewell = -2;

}  // namespace

Watchdog::Watchdog(Transport& transport, Timeout timeout)
    : transport_(transport),
      timeout_(std::move(timeout)),
      previous_((transport.rank() + transport.size() - 1) % transport.size()),
      tell_(transport.open(Direction::Send, (transport.rank() + 1) % transport.size(), kPieces)),
      hear_(transport.open(Direction::Receive, previous_, kPieces)) {
  hear_->post(kTag, &heardPiece_);
  try {
    thread_ = std::thread(&Watchdog::watch, this);
  } catch (const std::system_error&) {
    // Without a thread to spare, this replica goes unwatched.
    say(kFarewell);
  }
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    isEnding_ = true;
  }
  bell_.notify_one();
  thread_.joinable() ? thread_.join() : watch();
}

void Watchdog::watch() noexcept {
  try {
    Seconds silence{};
    while (said_ != kFarewell || !previousHasLeft_ || !tell_->isDone()) {
      const Clock::time_point start = Clock::now();
      const bool isEnding = rest();
      // The time for which the whole job was suspended does not count.
      const Seconds rested = std::min<Seconds>(Clock::now() - start, 2 * kHeartbeat);
      silence = listen() || previousHasLeft_ ? Seconds() : silence + rested;
      if (timeout_.seconds > 0 && silence.count() > timeout_.seconds) raiseAlarm(previous_);
      if (untoldAlarm_ || isEnding || showsLife_()) say(isEnding ? kFarewell : kAlive);
    }
  } catch (const std::exception&) {
    // The transport has broken for good, as the replica's own thread will find.
  }
}

bool Watchdog::rest() {
  std::unique_lock lock(mutex_);
  bell_.wait_for(lock, isEnding_ ? kPauseWhileEnding : kHeartbeat);
  return isEnding_;
}

bool Watchdog::listen() {
  bool hasHeard = false;
  for (; !previousHasLeft_ && hear_->isDone(); hasHeard = true) {
    if (heard_ >= 0) raiseAlarm(heard_);
    previousHasLeft_ = heard_ == kFarewell;
    if (!previousHasLeft_) hear_->post(kTag, &heardPiece_);
  }
  return hasHeard;
}

void Watchdog::say(int64_t word) {
  if (said_ == kFarewell || !tell_->isDone()) return;
  said_ = std::exchange(untoldAlarm_, std::nullopt).value_or(word);
  tell_->post(kTag, &saidPiece_);
}

void Watchdog::raiseAlarm(int64_t stalled) {
  if (std::exchange(hasRaisedAlarm_, true)) return;
  untoldAlarm_ = stalled;
  say(stalled);
  const std::string message = formatMessage(
      "rank {} has shown no sign of life for {} s (--timeout), so the job ends. With --checkpoint, --resume goes on "
      "from the last one, on any number of ranks.",
      stalled, timeout_.seconds);
  if (timeout_.onStall) timeout_.onStall(message);
  transport_.abandon(message);
}

}  // namespace onnxfit
