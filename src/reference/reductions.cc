#include <algorithm>
#include <cmath>
#include <limits>

#include "reference/families.h"

namespace onnxfit::reference {
namespace {

DType widened(DType dtype) {
  if (isFloat(dtype)) return DType::F64;
  return isUnsignedInteger(dtype) ? DType::U64 : DType::I64;
}

/// The result of combining nothing.
Tensor identityOf(Op combine, DType dtype) {
  if (combine == Op::Add || combine == Op::Mul) return Tensor::scalar(dtype, combine == Op::Mul ? 1 : 0);
  const bool lowest = combine == Op::Max;
  const double infinity = std::numeric_limits<double>::infinity();
  if (isFloat(dtype)) return Tensor::scalar(dtype, lowest ? -infinity : infinity);
  if (!isSignedInteger(dtype)) return Tensor::ofInts({dtype, {}}, {lowest ? 0 : -1});
  const int64_t highest = std::numeric_limits<int64_t>::max() >> (64 - 8 * byteSize(dtype));
  return Tensor::ofInts({dtype, {}}, {lowest ? -highest - 1 : highest});
}

Tensor reduce(const Node& node, const Tensor& x, Op combine) {
  Accumulators results(node.types[0], combine);
  Ints strides = rowMajorStrides(node.types[0].shape);
  for (int64_t axis : node.attributes.ints("axes")) strides[axis] = 0;
  Ints index(x.rank());
  for (int64_t i = 0; i < x.size(); ++i, advance(index, x.shape())) results.add(dot(index, strides), x, i);
  return results.result();
}

/// Calls `visit(number of the line, position of its first element, step, length)` for each line along the axis.
template <class Visit>
void forEachLine(const Node& node, const Tensor& x, Visit visit) {
  const int64_t axis = node.attributes.integer("axis");
  const int64_t length = x.shape()[axis];
  const int64_t inner = elementCount(x.shape(), axis + 1, x.rank());
  const int64_t lines = elementCount(x.shape(), 0, axis) * inner;
  for (int64_t line = 0; line < lines; ++line) visit(line, line / inner * length * inner + line % inner, inner, length);
}

/// NaN counts as the largest, as in NumPy.
bool isGreater(const Tensor& x, int64_t a, int64_t b) {
  if (isFloat(x.dtype())) return x.real(a) > x.real(b) || (std::isnan(x.real(a)) && !std::isnan(x.real(b)));
  return applyToIntegers(Op::Less, x.integer(b), x.integer(a), isUnsignedInteger(x.dtype())) != 0;
}

Tensor argMax(const Node& node, const Tensor& x) {
  Tensor result(node.types[0]);
  forEachLine(node, x, [&](int64_t line, int64_t first, int64_t step, int64_t length) {
    int64_t best = 0;
    for (int64_t i = 1; i < length; ++i) {
      if (isGreater(x, first + i * step, first + best * step)) best = i;
    }
    result.setInteger(line, best);
  });
  return result;
}

Tensor argSort(const Node& node, const Tensor& x) {
  Tensor result(node.types[0]);
  const bool descending = node.attributes.integer("descending") != 0;
  forEachLine(node, x, [&](int64_t /*line*/, int64_t first, int64_t step, int64_t length) {
    Ints order = range(0, length);
    std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
      return isGreater(x, first + (descending ? a : b) * step, first + (descending ? b : a) * step);
    });
    for (int64_t i = 0; i < length; ++i) result.setInteger(first + i * step, order[i]);
  });
  return result;
}

Tensor cumSum(const Node& node, const Tensor& x) {
  Tensor sums = x.converted(widened(x.dtype())).strided(x.shape(), rowMajorStrides(x.shape()));
  forEachLine(node, x, [&](int64_t /*line*/, int64_t first, int64_t step, int64_t length) {
    for (int64_t at = first + step; at < first + length * step; at += step) {
      isFloat(x.dtype())
          ? sums.setReal(at, sums.real(at) + sums.real(at - step))
          : sums.setInteger(at, applyToIntegers(Op::Add, sums.integer(at), sums.integer(at - step), false));
    }
  });
  return sums.converted(x.dtype());
}

template <class Number>
std::vector<Number> multiply(const std::vector<Number>& a, const std::vector<Number>& b, const Shape& shape,
                             int64_t depth) {
  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back();
  std::vector<Number> product(elementCount(shape));
  for (int64_t row = 0; row * columns < std::ssize(product); ++row) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t column = 0; column < columns; ++column) {
        product[row * columns + column] += a[row * depth + k] * b[(row / rows * depth + k) * columns + column];
      }
    }
  }
  return product;
}

}  // namespace

Accumulators::Accumulators(const TensorType& type, Op combine)
    : dtype_(type.dtype),
      combine_(combine),
      values_(identityOf(combine, dtype_).converted(widened(dtype_)).strided(type.shape, Ints(type.rank(), 0))) {}

void Accumulators::add(int64_t to, const Tensor& source, int64_t from) {
  if (isFloat(dtype_)) return values_.setReal(to, applyToReals(combine_, values_.real(to), source.real(from)));
  values_.setInteger(to,
                     applyToIntegers(combine_, values_.integer(to), source.integer(from), isUnsignedInteger(dtype_)));
}

Tensor evaluateAlongAxes(const Node& node, const Tensor& x) {
  switch (node.op) {
    case Op::ReduceSum: return reduce(node, x, Op::Add);
    case Op::ReduceMax: return reduce(node, x, Op::Max);
    case Op::ReduceMin: return reduce(node, x, Op::Min);
    case Op::ReduceProd: return reduce(node, x, Op::Mul);
    case Op::ArgMax: return argMax(node, x);
    case Op::ArgSort: return argSort(node, x);
    default: return cumSum(node, x);
  }
}

Tensor evaluateMatMul(const Node& node, const Tensor& a, const Tensor& b) {
  const TensorType& type = node.types[0];
  if (isFloat(type.dtype)) {
    return Tensor::ofReals(
        type, multiply(roundedFactor(a, a.rank() - 1, factorsOf(node)), roundedFactor(b, b.rank() - 2, factorsOf(node)),
                       type.shape, a.shape().back()));
  }
  // Unsigned, so that overflow wraps.
  const auto bitsOf = [](const Ints& values) { return std::vector<uint64_t>(values.begin(), values.end()); };
  const auto product = multiply(bitsOf(a.integers()), bitsOf(b.integers()), type.shape, a.shape().back());
  return Tensor::ofInts(type, Ints(product.begin(), product.end()));
}

}  // namespace onnxfit::reference
