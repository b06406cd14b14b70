#include "backends/cuda/uploader.h"

#include <algorithm>

namespace onnxfit::cuda {
namespace {

constexpr int64_t kPinnedBytes = 32 << 20;
/// The device fetches one piece while the host pins the next.
constexpr int64_t kPieceBytes = 4 << 20;
constexpr int64_t kBoundary = 256;

}  // namespace

void Uploader::upload(std::byte* to, Bytes from) {
  if (const auto sent = ahead_.find(from.data());
      sent != ahead_.end() && sent->second.tensor.bytes().size() == from.size()) {
    device_.await(Stream::Compute, arrived_);
    device_.copy(Stream::Compute, to, aheadOnDevice_.get() + sent->second.offset, std::ssize(from));
    return device_.mark(Stream::Compute, taken_);
  }
  if (!pinned_) pinned_ = device_.allocatePinned(kPinnedBytes);
  for (int64_t done = 0; done < std::ssize(from); done += kPieceBytes) {
    const int64_t bytes = std::min(std::ssize(from) - done, kPieceBytes);
    if (used_ + bytes > kPinnedBytes) {
      device_.wait(Stream::Compute);
      recycle();
    }
    std::copy_n(from.data() + done, bytes, pinned_.get() + used_);
    device_.copy(Stream::Compute, to + done, pinned_.get() + used_, bytes);
    used_ += roundUp(bytes, kBoundary);
  }
}

void Uploader::sendAhead(const NamedTensors& tensors) {
  forget();
  if (tensors.empty()) return;
  std::map<const std::byte*, Sent> places;
  int64_t total = 0;
  for (const auto& [name, tensor] : tensors) {
    if (places.try_emplace(tensor.data(), Sent{tensor, total}).second)
      total += roundUp(std::ssize(tensor.bytes()), kBoundary);
  }
  if (total > aheadBytes_) {
    // Grow by at least half, so that batches of many sizes cause few releases, each of which waits for the device.
    const int64_t bytes = std::max(total, aheadBytes_ + aheadBytes_ / 2);
    aheadOnHost_ = device_.allocatePinned(bytes);
    aheadOnDevice_ = device_.allocate(bytes);
    aheadBytes_ = bytes;
  }
  // The last batch has left the host before the step under way began, and left its place on the device just after.
  device_.wait(Stream::Upload);
  for (const auto& [address, sent] : places) copyBytes(sent.tensor.bytes(), aheadOnHost_.get() + sent.offset);
  device_.await(Stream::Upload, taken_);
  device_.copy(Stream::Upload, aheadOnDevice_.get(), aheadOnHost_.get(), total);
  device_.mark(Stream::Upload, arrived_);
  ahead_ = std::move(places);
}

}  // namespace onnxfit::cuda
