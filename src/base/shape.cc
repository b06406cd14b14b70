#include "base/shape.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/limits.h"

namespace onnxfit {
namespace {

/// A file can give an operator a tensor of too low a rank, so this is the user's fault.
size_t checkedPosition(const Ints& values, int64_t position) {
  if (position < 0 || position >= std::ssize(values)) reject("{} has too few axes", toString(values));
  return position;
}

}  // namespace

int64_t elementCount(const Shape& shape) { return elementCount(shape, 0, std::ssize(shape)); }

int64_t elementCount(const Shape& shape, int64_t begin, int64_t end) {
  if (std::ssize(shape) > kMostAxes) reject("a tensor cannot have {} axes: the most is {}", shape.size(), kMostAxes);
  int64_t count = 1;
  bool empty = false;
  for (int64_t axis = begin; axis < end; ++axis) {
    empty |= shape[axis] == 0;
    if (shape[axis] < 0 || __builtin_mul_overflow(count, std::max<int64_t>(shape[axis], 1), &count) ||
        count > kMostElements) {
      reject("{} is not a possible shape", toString(shape));
    }
  }
  return empty ? 0 : count;
}

Ints rowMajorStrides(const Shape& shape) { return stridesInOrder(shape, range(0, std::ssize(shape))); }

Ints stridesInOrder(const Shape& shape, const Ints& order) {
  Ints strides(shape.size());
  int64_t stride = 1;
  for (int64_t i = std::ssize(order) - 1; i >= 0; --i) {
    strides[order[i]] = stride;
    stride *= std::max<int64_t>(shape[order[i]], 1);
  }
  return strides;
}

Shape broadcastShapes(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    int64_t& dim = result[result.size() - shorter.size() + i];
    if (dim == 1) dim = shorter[i];
    if (shorter[i] != 1 && shorter[i] != dim) reject("shapes {} and {} do not broadcast", toString(a), toString(b));
  }
  return result;
}

Ints range(int64_t begin, int64_t end) {
  Ints values(std::max<int64_t>(end - begin, 0));
  std::iota(values.begin(), values.end(), begin);
  return values;
}

Ints permuted(const Ints& values, const Ints& order) {
  Ints result;
  for (int64_t position : order) result.push_back(values[checkedPosition(values, position)]);
  return result;
}

Ints inversePermutation(const Ints& order) {
  Ints inverse(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) inverse.at(order[i]) = i;
  return inverse;
}

bool isPermutation(const Ints& order) { return std::ranges::is_permutation(order, range(0, std::ssize(order))); }

Ints sublist(const Ints& values, int64_t begin, int64_t end) {
  if (begin < 0 || begin > end || end > std::ssize(values)) reject("{} has too few axes", toString(values));
  return {values.begin() + begin, values.begin() + end};
}

Ints joined(Ints first, const Ints& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Ints replaced(Ints values, int64_t position, int64_t value) {
  values[checkedPosition(values, position)] = value;
  return values;
}

bool contains(const Ints& values, int64_t value) { return std::ranges::find(values, value) != values.end(); }

bool advance(Ints& index, const Shape& shape) {
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    if (++index[axis] < shape[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

int64_t dot(const Ints& index, const Ints& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0});
}

std::string toString(const Ints& values) {
  std::string text = "[";
  for (size_t i = 0; i < values.size(); ++i) text += fmt::format("{}{}", i ? "," : "", values[i]);
  return text + "]";
}

std::string toString(const TensorType& type) { return std::string(shortNameOf(type.dtype)) + toString(type.shape); }

}  // namespace onnxfit
