#include "signals.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <string_view>

#include "base/printable.h"
#include "onnxfit/onnxfit.h"

namespace onnxfit::cli {
namespace {

constexpr int kStatusOfSignalZero = 128;
/// `timeout` signals its command and then the whole process group, which is one request.
constexpr int64_t kEchoMilliseconds = 20;

// NOLINTBEGIN(*-avoid-non-const-global-variables): a handler can reach nothing else.
std::atomic<int> received = 0;
std::atomic<int64_t> firstReceivedAt = 0;
std::atomic<bool> speaks = false;
// NOLINTEND(*-avoid-non-const-global-variables)

void say(std::string_view text) {
  [[maybe_unused]] const auto written = write(STDERR_FILENO, text.data(), text.size());
}

int64_t milliseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

/// A hang-up comes from both the terminal and the shell, and SIGXCPU comes every second. Neither means impatience.
bool repeatsByItself(int signal) { return signal == SIGHUP || signal == SIGXCPU; }

bool isIgnored(int signal) {
  struct sigaction action {};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

void handle(int signal) {
  const int interruptedError = errno;
  const int64_t now = milliseconds();
  if (int64_t first = 0; firstReceivedAt.compare_exchange_strong(first, now)) {
    received = signal;
    if (speaks) say("\nSaving after this step. A second signal exits at once.\n");
  } else if (now - first > kEchoMilliseconds && !repeatsByItself(signal)) {
    _exit(kStatusOfSignalZero + signal);
  }
  errno = interruptedError;
}

void catchSignals() {
  speaks = rank() == 0;
  struct sigaction action {};
  action.sa_handler = handle;
  action.sa_flags = SA_RESTART | SA_NODEFER;
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGXCPU}) sigaction(signal, &action, nullptr);
  // `nohup` asks for the run to go on.
  if (!isIgnored(SIGHUP)) sigaction(SIGHUP, &action, nullptr);
  // Ctrl-C also ends whatever reads the messages through a pipe.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
}

}  // namespace

void surviveFileSizeLimit() { static_cast<void>(std::signal(SIGXFSZ, SIG_IGN)); }

bool isAskedToStop() {
  [[maybe_unused]] static const bool isCatching = (catchSignals(), true);
  return received != 0;
}

// The signal may have come to another rank only.
int statusAfterStopping() { return kStatusOfSignalZero + (received != 0 ? received.load() : SIGTERM); }

void exitAtOnce(const std::string& message) {
  // Standard error may be just what has stalled.
  alarm(2);
  say("error: " + printable(message) + "\n");
  _exit(1);
}

}  // namespace onnxfit::cli
