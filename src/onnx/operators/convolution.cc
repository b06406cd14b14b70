// Convolution, its transpose, and its relatives that work on unfolded windows.
#include <algorithm>

#include "onnx/operators/families.h"
#include "onnx/operators/geometry.h"
#include "onnx/operators/interpolation.h"

namespace onnxfit::onnx {
namespace {

Value convolve(Op op, const OnnxNode& node, const Geometry& geometry, const Shape& result) {
  Attributes attributes = geometry.attributes();
  attributes.set("groups", node.integer("group", 1));
  return apply(op, {node.input(0), node.input(1)}, attributes, {{node.input(0).dtype(), result}});
}

Value conv(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value w = node.input(1);
  const Geometry geometry(node, x.shape(), spatialShape(w));
  return withBias(node, 2, convolve(Op::Conv, node, geometry, joined({x.dim(0), w.dim(0)}, geometry.output)));
}

Value convTranspose(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value w = node.input(1);
  Geometry geometry(node, spatialShape(w));
  if (x.rank() != w.rank()) reject("the weights {} do not fit the input {}", toString(w.shape()), toString(x.shape()));
  const int64_t rank = std::ssize(spatialShape(x));
  const Ints extra = boundedInts(node, "output_padding", rank, 0);
  Shape wanted = node.ints("output_shape", {});
  if (std::ssize(wanted) == x.rank()) wanted = sublist(wanted, 2, x.rank());
  if (!wanted.empty() && std::ssize(wanted) != rank) reject("output_shape must be {} numbers", rank);

  Shape shape = {x.dim(0), elementCount({w.dim(1), node.integer("group", 1)})};
  // The largest input that the forward convolution turns into x. Anything beyond it is zero.
  Shape reached = shape;
  for (int64_t i = 0; i < rank; ++i) {
    const int64_t stride = geometry.strides[i];
    const int64_t span = (x.dim(i + 2) - 1) * stride + geometry.extent(i);
    int64_t size = span + extra[i] - geometry.padBegin[i] - geometry.padEnd[i];
    if (!wanted.empty() || geometry.autoPad.starts_with("SAME")) {
      size = wanted.empty() ? x.dim(i + 2) * stride : std::max<int64_t>(wanted[i], 0);
      geometry.splitPadding(i, span + extra[i] - size);
    }
    shape.push_back(size);
    reached.push_back(std::min(size, span - geometry.padBegin[i] + stride - 1));
    if (reached.back() < 1) reject("the padding leaves nothing of axis {}", i + 2);
  }
  const Value y = convolve(Op::ConvInputGrad, node, geometry, reached);
  return withBias(node, 2, pad(y, Ints(y.rank(), 0), Ints(y.rank(), 1), shape));
}

/// Samples each window at its shifted taps, and multiplies the columns that result by the weights.
Value deformConv(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value w = node.input(1);
  const Geometry geometry(node, x.shape(), spatialShape(w));
  const int64_t groups = node.integer("group", 1);
  const int64_t offsetGroups = node.integer("offset_group", 1);
  if (groups < 1 || offsetGroups < 1 || x.dim(1) % offsetGroups != 0 || w.dim(0) % groups != 0 ||
      elementCount({w.dim(1), groups}) != x.dim(1)) {
    reject("the weights {} and the groups do not fit the input {}", toString(w.shape()), toString(x.shape()));
  }
  const int64_t rank = x.rank() - 2;
  const int64_t images = elementCount({x.dim(0), offsetGroups});
  const int64_t places = elementCount(geometry.window);
  const int64_t outputs = elementCount(geometry.output);
  const auto perTap = [&](size_t position, int64_t count) {
    const Shape expected = joined({x.dim(0), elementCount({offsetGroups, places, count})}, geometry.output);
    if (node.input(position).shape() != expected)
      reject("input {} must have the shape {}", position, toString(expected));
    return reshape(node.input(position), {images, places, count, outputs});
  };

  std::vector<Taps> taps;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Value offset = squeeze(sliceAxis(perTap(2, rank), 2, axis, 1), 2);
    taps.push_back(linearTaps(cast(geometry.tapCoordinates(node.graph(), axis), x.dtype()) + offset));
  }
  const Value grouped = reshape(x, joined({images, x.dim(1) / offsetGroups}, spatialShape(x)));
  Value columns = interpolate(grouped, iota(node.graph(), {images, 1, 1}, 0), taps);
  if (node.hasInput(4)) columns = columns * transposeMatrix(perTap(4, 1));
  const int64_t depth = w.dim(1) * places;
  const Value y = matmul(reshape(w, {groups, w.dim(0) / groups, depth}),
                         reshape(moveAxis(columns, 3, 1), {x.dim(0), groups, depth, outputs}));
  return withBias(node, 3, reshape(y, joined({x.dim(0), w.dim(0)}, geometry.output)));
}

Value col2Im(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape image = node.knownInts(1);
  const int64_t pixels = elementCount(image);
  const Geometry geometry(node, joined({1, 1}, image), node.knownInts(2));
  const int64_t places = elementCount(geometry.window);
  if (x.rank() != 3 || x.dim(1) % places != 0 || x.dim(2) != elementCount(geometry.output)) {
    reject("it needs columns [N, C * {}, {}], but got {}", places, elementCount(geometry.output), toString(x.shape()));
  }
  Values coordinates;
  for (int64_t axis = 0; axis < std::ssize(image); ++axis)
    coordinates.push_back(geometry.tapCoordinates(node.graph(), axis));
  const Value positions = pixelNumbers(full(node.graph(), {DType::I64, {}}, 0), coordinates, image);
  const Shape planes = {x.dim(0), x.dim(1) / places};
  const Value zeros = full(node.graph(), {x.dtype(), joined(planes, {pixels})}, 0);
  return reshape(scatterAdd(zeros, positions, reshape(x, joined(planes, positions.shape())), 2), joined(planes, image));
}

}  // namespace

Operators convolutionOperators() {
  return {
      {"Col2Im", col2Im, "d-"},
      {"Conv", conv, "dw"},
      {"ConvTranspose", convTranspose, "dw"},
      {"DeformConv", deformConv, "dwdwd"},
  };
}

}  // namespace onnxfit::onnx
