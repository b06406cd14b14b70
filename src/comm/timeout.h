#pragma once

#include <functional>
#include <string>

namespace onnxfit {

/// How long a replica may show no sign of life.
struct Timeout {
  double seconds = 0;  ///< 0 means no timeout.
  /// Optional. Called on another thread with a message that names the stalled replica, before the transport fails.
  std::function<void(const std::string&)> onStall;
};

}  // namespace onnxfit
