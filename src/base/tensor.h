#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "base/shape.h"

namespace onnxfit {

using Bytes = std::span<const std::byte>;

/// Returns the end of the copy. GCC 12's `ranges::copy` moves one byte at a time out of a const range.
inline std::byte* copyBytes(Bytes from, std::byte* to) { return std::copy_n(from.data(), from.size(), to); }

/// A row-major tensor in host memory. Copies share the elements, so only its maker may write to it.
/// The elements may lie inside a mapped file, and so need not be aligned.
class Tensor {
 public:
  Tensor() = default;
  /// Filled with zeros.
  explicit Tensor(TensorType type);
  /// A view of memory that `owner` keeps alive.
  Tensor(TensorType type, const std::byte* data, const std::shared_ptr<const void>& owner);

  static Tensor ofReals(TensorType type, const std::vector<double>& values);
  static Tensor ofInts(TensorType type, const Ints& values);
  static Tensor scalar(DType dtype, double value) { return ofReals({dtype, {}}, {value}); }

  const TensorType& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Shape& shape() const { return type_.shape; }
  int64_t rank() const { return type_.rank(); }
  int64_t size() const { return size_; }

  const std::byte* data() const { return data_.get(); }
  std::byte* data() { return data_.get(); }
  Bytes bytes() const { return {data(), static_cast<size_t>(size_ * byteSize(dtype()))}; }

  /// Element access that converts as a C cast does, except that floats saturate on their way to an integer.
  double real(int64_t index) const;
  int64_t integer(int64_t index) const;
  void setReal(int64_t index, double value);
  void setInteger(int64_t index, int64_t value);
  std::vector<double> reals() const;
  Ints integers() const;

  Tensor reshaped(Shape shape) const;
  Tensor converted(DType dtype) const;
  /// A copy of the elements at `offset + dot(index, strides)` for every index of `shape`.
  Tensor strided(const Shape& shape, const Ints& strides, int64_t offset = 0) const;
  Tensor transposed(const Ints& order) const;
  /// The inverse of `strided`: writes the elements of `source` to those places.
  void setStrided(const Tensor& source, const Ints& strides, int64_t offset = 0);

  bool allFinite() const;
  /// Same type, same bits.
  bool operator==(const Tensor& other) const;

 private:
  TensorType type_{DType::F32, {0}};
  int64_t size_ = 0;
  std::shared_ptr<std::byte> data_;
};

using NamedTensors = std::map<std::string, Tensor>;

template <class Map>
std::vector<std::string> keysOf(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.emplace_back(entry.first);
  return keys;
}

}  // namespace onnxfit
