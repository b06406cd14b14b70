#include "progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/printable.h"
#include "reports.h"

namespace onnxfit::cli {
namespace {

using namespace std::chrono_literals;

std::string clockTime(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole >= 3600) return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
  return fmt::format("{}:{:02}", whole / 60, whole % 60);
}

int64_t terminalWidth() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

bool canRedraw() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

/// A failure to show progress must not end the run.
void show(const std::string& text) { static_cast<void>(std::fputs(text.c_str(), stderr)); }

}  // namespace

Progress::Progress() : isTerminal_(canRedraw()) {}
Progress::~Progress() { endBar(); }

void Progress::endBar() {
  if (barIsShowing_) show("\n");
  barIsShowing_ = false;
}

void Progress::notice(const std::string& message) {
  show((barIsShowing_ ? "\r\x1b[K" : "") + printable(message) + "\n");
  barIsShowing_ = false;
}

void Progress::step(const StepReport& report) {
  const auto blend = [](double& average, double value, int64_t count) {
    average += (value - average) / static_cast<double>(std::clamp<int64_t>(count, 1, 20));
  };
  ++reports_;
  if (!report.skipped) blend(meanLoss_, report.loss, ++losses_);
  // The first step includes compiling, so the second starts these afresh.
  blend(seconds_, report.seconds, reports_ - 1);
  blend(examples_, static_cast<double>(report.examples), reports_ - 1);

  const bool isDue = Clock::now() - lastShown_ >= (isTerminal_ ? 100ms : 10s);
  if (report.evaluation)
    notice(fmt::format("epoch {}, step {}: held-out {}", report.epoch, report.step, summary(*report.evaluation)));
  if (!isDue && reports_ != 1 && report.step != report.total_steps) return;
  lastShown_ = Clock::now();

  const bool hasEnd = report.total_steps > 0;
  std::string line =
      fmt::format("step {}{}  loss {:.4f} (mean {:.4f})  {:.1f} examples/s", report.step,
                  hasEnd ? fmt::format("/{}", report.total_steps) : "", report.loss, meanLoss_, examples_ / seconds_);
  if (hasEnd) line += "  " + clockTime(seconds_ * static_cast<double>(report.total_steps - report.step)) + " left";
  if (!isTerminal_) return notice(line);
  const int64_t width = std::min<int64_t>(terminalWidth() - std::ssize(line) - 4, 30);
  if (hasEnd && width >= 10) {
    const int64_t done = width * report.step / report.total_steps;
    line = fmt::format("[{}{}] {}", std::string(done, '#'), std::string(width - done, '-'), line);
  }
  show("\r\x1b[K" + line.substr(0, terminalWidth() - 1));
  barIsShowing_ = true;
}

}  // namespace onnxfit::cli
