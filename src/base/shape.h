#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/dtype.h"

namespace onnxfit {

using Ints = std::vector<int64_t>;
using Shape = Ints;

/// The product of the dimensions. Rejects negative ones, and products too large to be a tensor.
int64_t elementCount(const Shape& shape);
/// The product of dimensions [begin, end).
int64_t elementCount(const Shape& shape, int64_t begin, int64_t end);

Ints rowMajorStrides(const Shape& shape);
/// The strides of a gapless tensor whose axes lie in memory in `order`, outermost first.
Ints stridesInOrder(const Shape& shape, const Ints& order);

/// The shape that NumPy's rules give two operands.
Shape broadcastShapes(const Shape& a, const Shape& b);

/// begin, begin + 1, ..., end - 1.
Ints range(int64_t begin, int64_t end);
/// `values[order[0]], values[order[1]], ...`
Ints permuted(const Ints& values, const Ints& order);
Ints inversePermutation(const Ints& order);
bool isPermutation(const Ints& order);
Ints sublist(const Ints& values, int64_t begin, int64_t end);
Ints joined(Ints first, const Ints& second);
Ints replaced(Ints values, int64_t position, int64_t value);
bool contains(const Ints& values, int64_t value);

/// Steps `index` to the next position of `shape` in row-major order. Returns false after the last.
bool advance(Ints& index, const Shape& shape);
int64_t dot(const Ints& index, const Ints& strides);

constexpr int64_t ceilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t roundUp(int64_t a, int64_t multiple) { return ceilDiv(a, multiple) * multiple; }

/// "[2,3]"
std::string toString(const Ints& values);

struct TensorType {
  DType dtype = DType::F32;
  Shape shape;

  int64_t rank() const { return std::ssize(shape); }
  int64_t size() const { return elementCount(shape); }
  int64_t bytes() const { return size() * byteSize(dtype); }
  bool operator==(const TensorType&) const = default;
};

/// "f32[2,3]"
std::string toString(const TensorType& type);

}  // namespace onnxfit
