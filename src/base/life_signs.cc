#include "base/life_signs.h"

#include <pthread.h>
#include <unistd.h>

#include <fstream>
#include <utility>

namespace onnxfit {

LifeSigns::LifeSigns() : statusPath_("/proc/self/task/" + std::to_string(gettid()) + "/stat") {
  pthread_getcpuclockid(pthread_self(), &clock_);
}

bool LifeSigns::showsLife() {
  timespec used{};
  if (clock_gettime(clock_, &used) != 0) return true;
  const int64_t nanoseconds = used.tv_sec * 1'000'000'000 + used.tv_nsec;
  if (std::exchange(nanoseconds_, nanoseconds) != nanoseconds) return true;
  std::string status;
  std::getline(std::ifstream(statusPath_), status);
  // The state's letter follows the thread's name, which is in parentheses.
  const size_t nameEnd = status.rfind(") ");
  return nameEnd != std::string::npos && (status[nameEnd + 2] == 'R' || status[nameEnd + 2] == 'D');
}

}  // namespace onnxfit
