// Convolution and pooling.
#include <algorithm>

#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

/// A sliding window with `auto_pad` and `ceil_mode` worked out.
struct Geometry {
  Geometry(const OnnxNode& node, Value x, const Shape& window);

  Attributes attributes() const { return {{"strides", strides}, {"dilations", dilations}, {"padding", padBegin}}; }

  Ints strides;
  Ints dilations;
  Ints padBegin;
  Ints padEnd;
  Shape output;  ///< The spatial axes only.
};

Geometry::Geometry(const OnnxNode& node, Value x, const Shape& window) {
  const int64_t rank = std::ssize(window);
  if (rank == 0 || x.rank() != rank + 2) reject("a window {} does not fit {}", toString(window), toString(x.shape()));
  const auto list = [&](const char* name, int64_t size, int64_t least) {
    Ints values = node.ints(name, Ints(size, least));
    if (std::ssize(values) != size || std::ranges::min(values) < least || std::ranges::max(values) > INT32_MAX) {
      reject("{} must be {} numbers of at least {}", name, size, least);
    }
    return values;
  };
  list("kernel_shape", rank, 1);
  strides = list("strides", rank, 1);
  dilations = list("dilations", rank, 1);
  const std::string autoPad = node.text("auto_pad", "NOTSET");
  const Ints pads = autoPad == "VALID" ? Ints(2 * rank, 0) : list("pads", 2 * rank, 0);
  padBegin = sublist(pads, 0, rank);
  padEnd = sublist(pads, rank, 2 * rank);

  for (int64_t i = 0; i < rank; ++i) {
    const int64_t size = x.dim(i + 2);
    const int64_t extent = (window[i] - 1) * dilations[i] + 1;
    if (autoPad.starts_with("SAME")) {
      const int64_t needed = std::max<int64_t>((ceilDiv(size, strides[i]) - 1) * strides[i] + extent - size, 0);
      padBegin[i] = autoPad == "SAME_UPPER" ? needed / 2 : needed - needed / 2;
      padEnd[i] = needed - padBegin[i];
    }
    const int64_t travel = size + padBegin[i] + padEnd[i] - extent + (node.flag("ceil_mode") ? strides[i] - 1 : 0);
    if (travel < 0) reject("the input {} is smaller than the window {}", toString(x.shape()), toString(window));
    int64_t count = travel / strides[i] + 1;
    // Rounding up must not add a window that starts in the padding.
    if (node.flag("ceil_mode") && (count - 1) * strides[i] >= size + padBegin[i]) --count;
    output.push_back(count);
  }
}

Value perChannel(Value bias, int64_t rank) { return reshape(bias, joined({bias.size()}, Shape(rank - 2, 1))); }

Value conv(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value w = node.input(1);
  const Geometry geometry(node, x, sublist(w.shape(), 2, w.rank()));
  Attributes attributes = geometry.attributes();
  attributes.set("groups", node.integer("group", 1));
  const Value y = apply(Op::Conv, {x, w}, attributes, {{x.dtype(), joined({x.dim(0), w.dim(0)}, geometry.output)}});
  return node.hasInput(2) ? y + perChannel(node.input(2), y.rank()) : y;
}

const Node& pool(Op op, Value x, const Geometry& geometry, const Shape& window) {
  Attributes attributes = geometry.attributes();
  attributes.set("window", window);
  return x.graph().add(op, {x}, attributes, {{x.dtype(), joined({x.dim(0), x.dim(1)}, geometry.output)}});
}

Values maxPool(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape& window = node.attribute("kernel_shape").ints;
  const Node& pooled = pool(Op::MaxPool, x, Geometry(node, x, window), window);
  if (!node.hasOutput(1)) return {pooled.result()};

  // ONNX's indices count through the whole tensor, with the spatial axes in either order.
  const Shape plane = sublist(x.shape(), 2, x.rank());
  Value position = cast(pooled.result(1), DType::I64);
  if (node.flag("storage_order")) {
    const Shape reversed(plane.rbegin(), plane.rend());
    Ints order = range(0, std::ssize(plane));
    std::ranges::reverse(order);
    const Value columnMajor = transpose(reshape(iota(node.graph(), {elementCount(plane)}, 0), reversed), order);
    position = gather(reshape(columnMajor, {elementCount(plane)}), position, 0);
  }
  const Value planeNumber =
      iota(node.graph(), x.shape(), 0) * static_cast<double>(x.dim(1)) + iota(node.graph(), x.shape(), 1);
  return {pooled.result(), planeNumber * static_cast<double>(elementCount(plane)) + position};
}

Value averagePool(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape& window = node.attribute("kernel_shape").ints;
  const Geometry geometry(node, x, window);
  // The divisor is the same pool over ones: ones in the padding too, if that counts.
  Geometry counting = geometry;
  Shape ones = joined({1, 1}, sublist(x.shape(), 2, x.rank()));
  for (size_t i = 0; i < window.size() && node.flag("count_include_pad"); ++i) {
    ones[i + 2] += geometry.padBegin[i] + geometry.padEnd[i];
    counting.padBegin[i] = 0;
  }
  const Value counts = pool(Op::SumPool, full(node.graph(), {x.dtype(), ones}, 1), counting, window).result();
  return pool(Op::SumPool, x, geometry, window).result() / counts;
}

Value globalAveragePool(const OnnxNode& node) { return mean(node.input(0), range(2, node.input(0).rank())); }

Value globalMaxPool(const OnnxNode& node) {
  return reduce(Op::ReduceMax, node.input(0), range(2, node.input(0).rank()));
}

}  // namespace

Operators convolutionOperators() {
  return {
      {"AveragePool", averagePool},     {"Conv", conv, "dw"}, {"GlobalAveragePool", globalAveragePool},
      {"GlobalMaxPool", globalMaxPool}, {"MaxPool", maxPool},
  };
}

}  // namespace onnxfit::onnx
