#pragma once

#include <map>

#include "backends/cuda/device.h"
#include "base/tensor.h"

namespace onnxfit::cuda {

/// Copies to the device in the order of the Compute stream. It goes through pinned memory, so the host need not wait.
class Uploader {
 public:
  explicit Uploader(Device& device) : device_(device), arrived_(device.newEvent()), taken_(device.newEvent()) {}

  void upload(std::byte* to, Bytes from);
  /// Starts to move the tensors to the device beside the Compute stream's work, so that their `upload` is a copy within
  /// the device. They must not change before that `upload`, or before `forget`.
  void sendAhead(const NamedTensors& tensors);
  void forget() { ahead_.clear(); }
  /// Call this when the Compute stream has caught up.
  void recycle() { used_ = 0; }

 private:
  struct Sent {
    Tensor tensor;
    int64_t offset;
  };

  Device& device_;
  std::shared_ptr<std::byte> pinned_;
  int64_t used_ = 0;

  std::map<const std::byte*, Sent> ahead_;
  std::shared_ptr<std::byte> aheadOnHost_;
  std::shared_ptr<std::byte> aheadOnDevice_;
  int64_t aheadBytes_ = 0;
  Event arrived_;
  Event taken_;
};

}  // namespace onnxfit::cuda
