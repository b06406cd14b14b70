#pragma once

#include <cstdint>
#include <ctime>
#include <string>

namespace onnxfit {

/// Lets another thread tell whether the thread that made this object is making progress.
class LifeSigns {
 public:
  LifeSigns();

  /// Whether the watched thread has run since the last call, or is only waiting for a core or for a disk.
  bool showsLife();

 private:
  clockid_t clock_{};
  std::string statusPath_;
  int64_t nanoseconds_ = 0;
};

}  // namespace onnxfit
