// Spatial transformers: a grid of coordinates, and an image read at them.
#include "onnx/operators/families.h"
#include "onnx/operators/geometry.h"
#include "onnx/operators/interpolation.h"

namespace onnxfit::onnx {
namespace {

/// The pixel coordinate that stands for -1. By symmetry, +1 is as far from the last pixel.
double lowEdge(const OnnxNode& node) { return node.flag("align_corners") ? 0 : -0.5; }

/// Where the padding mode finds the pixel for a coordinate.
Value folded(const OnnxNode& node, Value coordinate, double size) {
  const std::string padding = node.text("padding_mode", "zeros");
  if (padding == "zeros") return coordinate;
  if (padding != "border" && padding != "reflection") reject("padding_mode \"{}\" is not known", padding);
  if (padding == "reflection" && size > 1) {
    const double period = 2 * (size - 1 - 2 * lowEdge(node));
    const Value distance = abs(coordinate - lowEdge(node));
    const Value phase = distance - floor(distance / period) * period;
    coordinate = minimum(phase, period - phase) + lowEdge(node);
  }
  return minimum(maximum(coordinate, 0.0), size - 1);
}

Taps gridTaps(const OnnxNode& node, Value normalised, double size) {
  const Value coordinate = (normalised + 1.0) * ((size - 1) / 2 - lowEdge(node)) + lowEdge(node);
  const std::string mode = node.text("mode", "linear");
  if (mode == "nearest") return {{apply(Op::Round, {folded(node, coordinate, size)}), fullLike(coordinate, 1)}};
  const bool isCubic = mode == "cubic" || mode == "bicubic";
  if (!isCubic && mode != "linear" && mode != "bilinear") reject("mode \"{}\" is not known", mode);
  Taps taps = isCubic ? cubicTaps(coordinate) : linearTaps(coordinate);
  for (Tap& tap : taps) tap.coordinate = folded(node, tap.coordinate, size);
  return taps;
}

Value gridSample(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value grid = node.input(1);
  const int64_t rank = std::ssize(spatialShape(x));
  if (grid.rank() != x.rank() || grid.dim(0) != x.dim(0) || grid.dim(-1) != rank) {
    reject("the grid {} does not fit the input {}", toString(grid.shape()), toString(x.shape()));
  }
  std::vector<Taps> taps;
  for (int64_t axis = 0; axis < rank; ++axis) {
    // The grid lists the innermost axis first.
    const Value normalised = squeeze(sliceAxis(grid, rank + 1, rank - 1 - axis, 1), rank + 1);
    taps.push_back(gridTaps(node, normalised, static_cast<double>(x.dim(axis + 2))));
  }
  const Value image = iota(node.graph(), sublist(grid.shape(), 0, rank + 1), 0);
  const Value samples = interpolate(isFloat(x.dtype()) ? x : cast(x, DType::F64), image, taps);
  return cast(moveAxis(samples, rank + 1, 1), x.dtype());
}

Value affineGrid(const OnnxNode& node) {
  const Value theta = node.input(0);
  const Shape size = node.knownInts(1);
  const int64_t rank = std::ssize(size) - 2;
  if (rank < 1 || theta.shape() != Shape{size[0], rank, rank + 1}) {
    reject("theta {} does not fit the size {}", toString(theta.shape()), toString(size));
  }
  const Shape plane = sublist(size, 2, rank + 2);
  const int64_t points = elementCount(plane);
  Values rows;
  for (int64_t axis = rank - 1; axis >= 0; --axis) {
    const double halfSpan = static_cast<double>(plane[axis] - 1) / 2 - lowEdge(node);
    const Value fromEdge = cast(iota(node.graph(), plane, axis), theta.dtype()) - lowEdge(node);
    rows.push_back(reshape(broadcast(fromEdge / (halfSpan > 0 ? halfSpan : 1) - 1.0, plane), {1, points}));
  }
  rows.push_back(fullLike(rows[0], 1));
  return reshape(transposeMatrix(matmul(theta, concat(rows, 0))), joined(joined({size[0]}, plane), {rank}));
}

}  // namespace

Operators samplingOperators() {
  return {
      {"AffineGrid", affineGrid, "d-"},
      {"GridSample", gridSample},
  };
}

}  // namespace onnxfit::onnx
