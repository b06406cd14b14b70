#pragma once

#include <functional>
#include <string>

namespace onnxfit {

/// How long a replica may show no sign of life.
struct Timeout {
  double seconds = 0;  ///< 0: for ever.
  /// Optional. Gets a message that names the replica, on another thread, before the transport is abandoned.
  std::function<void(const std::string&)> onStall;
};

}  // namespace onnxfit
