// Operators whose result's shape depends on values, which must therefore be known when the graph is compiled.
#include <algorithm>
#include <cmath>

#include "onnx/operators/families.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

Ints nonZeroPositions(const Tensor& x) {
  Ints positions = range(0, x.size());
  std::erase_if(positions, [&](int64_t position) { return x.real(position) == 0; });
  return positions;
}

/// The first input, and the axis to work along. Without an axis, the input is flattened.
std::pair<Value, int64_t> alongAxisOrFlat(const OnnxNode& node) {
  const Value x = node.input(0);
  if (node.has("axis")) return {x, node.axis(0)};
  return {reshape(x, {x.size()}), 0};
}

Value nonZero(const OnnxNode& node) {
  const Value x = node.input(0);
  const Ints positions = nonZeroPositions(node.known(x));
  const Ints strides = rowMajorStrides(x.shape());
  checkTable({x.rank(), std::ssize(positions)});
  Ints coordinates;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    for (int64_t position : positions) coordinates.push_back(position / strides[axis] % x.dim(axis));
  }
  return reshape(constant(node.graph(), coordinates), {x.rank(), std::ssize(positions)});
}

Value compress(const OnnxNode& node) {
  const auto [x, axis] = alongAxisOrFlat(node);
  const Ints kept = nonZeroPositions(node.known(node.input(1)));
  if (node.input(1).rank() != 1 || (!kept.empty() && kept.back() >= x.dim(axis))) {
    reject("the condition {} does not fit an axis of size {}", toString(node.input(1).shape()), x.dim(axis));
  }
  return gather(x, constant(node.graph(), kept), axis);
}

/// NaN comes last.
bool isLess(const Tensor& x, int64_t a, int64_t b) {
  if (isFloat(x.dtype())) return x.real(a) < x.real(b) || (std::isnan(x.real(b)) && !std::isnan(x.real(a)));
  if (x.dtype() == DType::U64) return static_cast<uint64_t>(x.integer(a)) < static_cast<uint64_t>(x.integer(b));
  return x.integer(a) < x.integer(b);
}

/// The numbers of a matrix's rows, grouped by equal contents, in the lexicographic order of those.
std::vector<Ints> groupEqualRows(const Tensor& matrix) {
  const int64_t width = matrix.shape()[1];
  const auto precedes = [&](int64_t a, int64_t b) {
    for (int64_t i = 0; i < width; ++i) {
      if (isLess(matrix, a * width + i, b * width + i)) return true;
      if (isLess(matrix, b * width + i, a * width + i)) return false;
    }
    return false;
  };
  Ints order = range(0, matrix.shape()[0]);
  std::ranges::stable_sort(order, precedes);
  std::vector<Ints> groups;
  for (int64_t row : order) {
    if (groups.empty() || precedes(groups.back()[0], row)) groups.emplace_back();
    groups.back().push_back(row);
  }
  return groups;
}

Values unique(const OnnxNode& node) {
  const auto [x, axis] = alongAxisOrFlat(node);
  std::vector<Ints> groups = groupEqualRows(node.known(flatten(moveAxis(x, axis, 0), 1)));
  if (!node.flag("sorted", true)) std::ranges::sort(groups);
  Ints firsts;
  Ints counts;
  Ints inverse(x.dim(axis));
  for (const Ints& group : groups) {
    for (int64_t row : group) inverse[row] = std::ssize(firsts);
    firsts.push_back(group[0]);
    counts.push_back(std::ssize(group));
  }
  const Value indices = constant(node.graph(), firsts);
  return {gather(x, indices, axis), indices, constant(node.graph(), inverse), constant(node.graph(), counts)};
}

}  // namespace

Operators selectionOperators() {
  return {
      {"Compress", compress, "p-"},
      {"NonZero", nonZero, "-"},
      {"Unique", unique, "-"},
  };
}

}  // namespace onnxfit::onnx
