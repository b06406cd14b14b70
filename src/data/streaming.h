// Reading large arrays of a mapped file without keeping them in memory. Each of these takes any tensor, and treats a
// small one, or one that lies elsewhere, as ordinary memory.
#pragma once

#include <functional>

#include "base/file.h"

namespace onnxfit {

/// Up to this size, an array is worth keeping in memory.
inline constexpr int64_t kLargestHeldBytes = 8 << 20;

class StreamedFile;

/// As MappedFile::open, but the large tensors that point into this mapping are streamed.
std::shared_ptr<const MappedFile> openForStreaming(const std::string& path);

bool isStreamed(const Tensor& array);

/// The bytes that are free for temporary files.
int64_t temporarySpace();

/// A streamed tensor in a temporary file, or failing that in memory. `elements(first, count)` gives its parts, in
/// order.
Tensor makeStreamed(const TensorType& type, const std::function<Tensor(int64_t, int64_t)>& elements);

/// One pass over an array, from front to back, which gives back the memory of what it has left behind.
class Sweep {
 public:
  explicit Sweep(const Tensor& array);
  Sweep(const Sweep&) = delete;
  Sweep& operator=(const Sweep&) = delete;
  ~Sweep();

  /// Says that the elements before this one have been read.
  void reach(int64_t element) {
    if (file_ && element * width_ - released_ >= kStrideBytes) release(element * width_);
  }

  static constexpr int64_t kStrideBytes = 1 << 20;

 private:
  void release(int64_t end);

  std::shared_ptr<const StreamedFile> file_;
  Bytes bytes_;
  int64_t width_;
  int64_t released_ = 0;
};

/// The first position in an array for which `test` holds.
template <class Test>
std::optional<int64_t> findPosition(const Tensor& array, const Test& test) {
  Sweep sweep(array);
  for (int64_t i = 0; i < array.size(); ++i) {
    if (test(i)) return i;
    sweep.reach(i);
  }
  return std::nullopt;
}

/// The same as checksum(array.bytes(), seed).
uint64_t sweptChecksum(const Tensor& array, uint64_t seed);

/// Takes runs of elements from anywhere in an array, which must outlive it.
class ElementReader {
 public:
  /// Rejects a file that has been written to since it was opened.
  explicit ElementReader(const Tensor& array);

  void copy(int64_t first, int64_t count, std::byte* to) const;
  /// Whether a read has had to wait for the disk. Until then, to prefetch would only cost time.
  bool wantsPrefetch() const;
  /// Has the system fetch these from the disk, without waiting for it.
  void prefetch(int64_t first, int64_t count) const;

 private:
  std::shared_ptr<const StreamedFile> file_;
  Bytes bytes_;
  int64_t width_;
};

}  // namespace onnxfit
