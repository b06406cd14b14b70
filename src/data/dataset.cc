#include "data/dataset.h"

#include <algorithm>

#include "base/error.h"
#include "base/random.h"

namespace onnxfit {

Dataset::Dataset(std::string path, NamedTensors arrays) : path_(std::move(path)), arrays_(std::move(arrays)) {
  const std::string* first = nullptr;
  for (const auto& [name, array] : arrays_) {
    if (array.rank() == 0) continue;
    if (first == nullptr) {
      first = &name;
      size_ = array.shape()[0];
    }
    if (array.shape()[0] != size_) {
      reject(
          "{}: array \"{}\" has {} examples, but \"{}\" has {}. Every array needs its examples along the first axis.",
          path_, name, array.shape()[0], *first, size_);
    }
  }
  if (size_ == 0) reject("{}: there are no examples. Every array needs its examples along the first axis.", path_);
}

NamedTensors Dataset::batch(std::span<const int64_t> examples) {
  NamedTensors batch;
  for (const auto& [name, array] : arrays_) {
    if (array.rank() == 0) {
      batch[name] = array;
      continue;
    }
    const TensorType type{array.dtype(), replaced(array.shape(), 0, std::ssize(examples))};
    Tensor& buffer = buffers_[name];
    if (buffer.size() < type.size()) buffer = Tensor(type);
    const int64_t rowBytes = array.type().bytes() / size_;
    std::byte* row = buffer.data();
    for (int64_t example : examples) row = std::copy_n(array.data() + example * rowBytes, rowBytes, row);
    batch[name] = Tensor(type, buffer.data(), std::make_shared<Tensor>(buffer));
  }
  return batch;
}

Ints shuffledOrder(int64_t examples, uint64_t seed, int64_t epoch) {
  // Fisher-Yates by hand, because std::shuffle differs between standard libraries.
  const RandomStream random = RandomStream(seed).fork(kRandomShuffle).fork(epoch);
  Ints order = range(0, examples);
  for (int64_t i = examples - 1; i > 0; --i) std::swap(order[i], order[random.bits(i) % (i + 1)]);
  return order;
}

}  // namespace onnxfit
