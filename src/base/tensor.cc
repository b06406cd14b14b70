#include "base/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "base/error.h"

namespace onnxfit {
namespace {

template <class T>
T load(const std::byte* data, int64_t index) {
  T value;
  std::memcpy(&value, data + index * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <class T>
void store(std::byte* data, int64_t index, T value) {
  std::memcpy(data + index * int64_t{sizeof(T)}, &value, sizeof(T));
}

template <class Integer>
Integer saturate(double value) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(value)) return 0;
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  return value <= static_cast<double>(Limits::min()) ? Limits::min() : static_cast<Integer>(value);
}

/// Copies between a row-major run of elements and the strided places of `shape`, in the direction given.
template <class T, bool kToStrided>
void copyStridedAs(std::byte* to, const std::byte* from, const Shape& shape, const Ints& strides, int64_t offset) {
  const Shape outer = sublist(shape, 0, std::max<int64_t>(std::ssize(shape) - 1, 0));
  const int64_t length = shape.empty() ? 1 : shape.back();
  const int64_t step = shape.empty() ? 1 : strides.back();
  // Across strides, narrow bands keep the cache lines of one row for the next.
  const int64_t band = step > 1 ? 128 : length;
  for (int64_t first = 0; first < length; first += band) {
    Ints index(outer.size());
    int64_t row = 0;
    do {
      const int64_t start = offset + dot(index, strides);
      for (int64_t i = first, end = std::min(first + band, length); i < end; ++i) {
        const int64_t place = start + i * step;
        store(to, kToStrided ? place : row + i, load<T>(from, kToStrided ? row + i : place));
      }
      row += length;
    } while (advance(index, outer));
  }
}

template <bool kToStrided>
void copyStrided(std::byte* to, const std::byte* from, const TensorType& type, const Ints& strides, int64_t offset) {
  if (type.size() == 0) return;
  switch (byteSize(type.dtype)) {
    case 1: return copyStridedAs<uint8_t, kToStrided>(to, from, type.shape, strides, offset);
    case 2: return copyStridedAs<uint16_t, kToStrided>(to, from, type.shape, strides, offset);
    case 4: return copyStridedAs<uint32_t, kToStrided>(to, from, type.shape, strides, offset);
    default: return copyStridedAs<uint64_t, kToStrided>(to, from, type.shape, strides, offset);
  }
}

}  // namespace

Tensor::Tensor(TensorType type) : type_(std::move(type)), size_(type_.size()) {
  // calloc leaves large blocks untouched until they are written.
  void* memory = std::calloc(std::max<int64_t>(size_, 1), byteSize(dtype()));
  if (memory == nullptr) fail("out of memory for a tensor of type {}", toString(type_));
  data_.reset(static_cast<std::byte*>(memory), std::free);
}

Tensor::Tensor(TensorType type, const std::byte* data, const std::shared_ptr<const void>& owner)
    : type_(std::move(type)), size_(type_.size()), data_(owner, const_cast<std::byte*>(data)) {}

Tensor Tensor::ofReals(TensorType type, const std::vector<double>& values) {
  Tensor tensor(std::move(type));
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.setReal(i, values.at(i));
  return tensor;
}

Tensor Tensor::ofInts(TensorType type, const Ints& values) {
  Tensor tensor(std::move(type));
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.setInteger(i, values.at(i));
  return tensor;
}

double Tensor::real(int64_t index) const {
  switch (dtype()) {
    case DType::F16: return fromFloat16(load<uint16_t>(data(), index));
    case DType::BF16: return fromBFloat16(load<uint16_t>(data(), index));
    case DType::F32: return load<float>(data(), index);
    case DType::F64: return load<double>(data(), index);
    case DType::U64: return static_cast<double>(load<uint64_t>(data(), index));
    default: return static_cast<double>(integer(index));
  }
}

int64_t Tensor::integer(int64_t index) const {
  switch (dtype()) {
    case DType::Bool: return load<uint8_t>(data(), index) != 0 ? 1 : 0;
    case DType::I8: return load<int8_t>(data(), index);
    case DType::I16: return load<int16_t>(data(), index);
    case DType::I32: return load<int32_t>(data(), index);
    case DType::U8: return load<uint8_t>(data(), index);
    case DType::U16: return load<uint16_t>(data(), index);
    case DType::U32: return load<uint32_t>(data(), index);
    case DType::I64:
    case DType::U64: return load<int64_t>(data(), index);
    default: return saturate<int64_t>(real(index));
  }
}

void Tensor::setReal(int64_t index, double value) {
  switch (dtype()) {
    case DType::F16: return store(data(), index, toFloat16(value));
    case DType::BF16: return store(data(), index, toBFloat16(value));
    case DType::F32: return store(data(), index, static_cast<float>(value));
    case DType::F64: return store(data(), index, value);
    case DType::Bool: return store(data(), index, value != 0);
    case DType::I32: return store(data(), index, saturate<int32_t>(value));
    case DType::U64: return store(data(), index, saturate<uint64_t>(value));
    default: return setInteger(index, saturate<int64_t>(value));
  }
}

void Tensor::setInteger(int64_t index, int64_t value) {
  if (isFloat(dtype())) return setReal(index, static_cast<double>(value));
  if (dtype() == DType::Bool) return store(data(), index, value != 0);
  switch (byteSize(dtype())) {
    case 1: return store(data(), index, static_cast<uint8_t>(value));
    case 2: return store(data(), index, static_cast<uint16_t>(value));
    case 4: return store(data(), index, static_cast<uint32_t>(value));
    default: return store(data(), index, value);
  }
}

std::vector<double> Tensor::reals() const {
  std::vector<double> values(size_);
  for (int64_t i = 0; i < size_; ++i) values[i] = real(i);
  return values;
}

Ints Tensor::integers() const {
  Ints values(size_);
  for (int64_t i = 0; i < size_; ++i) values[i] = integer(i);
  return values;
}

Tensor Tensor::reshaped(Shape shape) const {
  if (elementCount(shape) != size_) fail("cannot view {} as {}", toString(type_), toString(shape));
  Tensor view = *this;
  view.type_.shape = std::move(shape);
  return view;
}

Tensor Tensor::converted(DType target) const {
  if (target == dtype()) return *this;
  Tensor result({target, shape()});
  if (isFloat(dtype()) || isFloat(target)) {
    for (int64_t i = 0; i < size_; ++i) result.setReal(i, real(i));
  } else {
    for (int64_t i = 0; i < size_; ++i) result.setInteger(i, integer(i));
  }
  return result;
}

Tensor Tensor::strided(const Shape& shape, const Ints& strides, int64_t offset) const {
  Tensor result({dtype(), shape});
  copyStrided<false>(result.data(), data(), result.type(), strides, offset);
  return result;
}

Tensor Tensor::transposed(const Ints& order) const {
  return strided(permuted(shape(), order), permuted(rowMajorStrides(shape()), order));
}

void Tensor::setStrided(const Tensor& source, const Ints& strides, int64_t offset) {
  copyStrided<true>(data(), source.data(), source.type(), strides, offset);
}

bool Tensor::allFinite() const {
  // The compiler vectorises a loop of a fixed length.
  constexpr int64_t kRun = 64;
  constexpr uint32_t kExponent = 0x7f800000;
  int64_t i = 0;
  for (; dtype() == DType::F32 && i + kRun <= size_; i += kRun) {
    uint32_t flaws = 0;
    for (int64_t j = 0; j < kRun; ++j) flaws |= (load<uint32_t>(data(), i + j) & kExponent) == kExponent ? 1 : 0;
    if (flaws != 0) return false;
  }
  for (; i < size_ && isFloat(dtype()); ++i) {
    if (!std::isfinite(real(i))) return false;
  }
  return true;
}

bool Tensor::operator==(const Tensor& other) const {
  return type_ == other.type_ &&
         (size_ == 0 || data() == other.data() || std::memcmp(data(), other.data(), bytes().size()) == 0);
}

}  // namespace onnxfit
