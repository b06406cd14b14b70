#pragma once

#include <cstdint>
#include <ctime>
#include <string>

namespace onnxfit {

/// Lets another thread tell whether the one that made this is getting anywhere.
class LifeSigns {
 public:
  LifeSigns();

  /// Whether that thread has run since the last call, or is only waiting for a core or for a disk.
  bool showsLife();

 private:
  clockid_t clock_{};
  std::string statusPath_;
  int64_t nanoseconds_ = 0;
};

}  // namespace onnxfit
