// Pooling over regions of interest, and choosing among boxes.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "onnx/operators/families.h"
#include "onnx/operators/interpolation.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

void requireRegions(Value x, Value regions, int64_t columns) {
  if (x.rank() != 4 || regions.rank() != 2 || regions.dim(1) != columns) {
    reject("it needs images [N, C, H, W] and regions [R, {}], but got {} and {}", columns, toString(x.shape()),
           toString(regions.shape()));
  }
}

/// RoiAlign's samples along one spatial axis, within [region, bin row, bin column, sample row, sample column].
struct BinSamples {
  BinSamples(const OnnxNode& node, int64_t axis);

  Taps taps;
  Value count;   ///< In each bin of a region.
  Value isUsed;  ///< Every region has room for the largest count.
};

BinSamples::BinSamples(const OnnxNode& node, int64_t axis) {
  const Value regions = node.input(1);
  const std::string transform =
      node.text("coordinate_transformation_mode", node.opset() < 16 ? "output_half_pixel" : "half_pixel");
  const bool isCentred = transform == "half_pixel";
  if (!isCentred && transform != "output_half_pixel")
    reject("coordinate_transformation_mode \"{}\" is not known", transform);
  const int64_t bins = node.integer(axis == 0 ? "output_height" : "output_width", 1);
  const int64_t ratio = node.integer("sampling_ratio", 0);
  if (bins < 1 || ratio < 0) reject("the output's size must be positive, and sampling_ratio not negative");
  const auto edge = [&](int64_t column) {
    const Value scaled = sliceAxis(regions, 1, column, 1) * node.real("spatial_scale", 1) - (isCentred ? 0.5 : 0.0);
    return reshape(scaled, {regions.dim(0), 1, 1, 1, 1});
  };
  const auto steps = [&](int64_t along, int64_t size) {
    return cast(iota(node.graph(), replaced(Shape(5, 1), along, size), along), regions.dtype());
  };
  const Value start = edge(1 - axis);
  const Value length = edge(3 - axis) - start;
  const Value binSize = (isCentred ? length : maximum(length, 1.0)) / static_cast<double>(bins);
  count = ratio > 0 ? fullLike(binSize, static_cast<double>(ratio)) : -floor(-binSize);
  const int64_t capacity = ratio > 0 ? ratio : std::ranges::max(joined(node.known(count).integers(), {1}));
  if (capacity > INT16_MAX) reject("{} samples along a bin are too many", capacity);

  const Value sample = steps(3 + axis, capacity);
  isUsed = less(sample, count);
  count = maximum(count, 1.0);
  const Value coordinate = start + steps(1 + axis, bins) * binSize + (sample + 0.5) * binSize / count;
  const auto size = static_cast<double>(node.input(0).dim(2 + axis));
  // A sample within one pixel of the image moves onto its edge, and any other is zero.
  const Value counts = isUsed & lessEqual(-1.0, coordinate) & lessEqual(coordinate, size);
  taps = linearTaps(select(counts, minimum(maximum(coordinate, 0.0), size - 1), -2.0));
}

Value roiAlign(const OnnxNode& node) {
  const Value x = node.input(0);
  requireRegions(x, node.input(1), 4);
  const std::string mode = node.text("mode", "avg");
  if (mode != "avg" && mode != "max") reject("mode \"{}\" is not known", mode);
  const BinSamples rows(node, 0);
  const BinSamples columns(node, 1);
  const Value image = reshape(wrapIndices(node.input(2), x.dim(0)), rows.count.shape());
  // ONNX's maximum is over the weighted pixels, not over the interpolated samples.
  const Value samples = interpolate(x, image, {rows.taps, columns.taps}, mode == "avg" ? Op::Add : Op::Max);
  Value pooled;
  if (mode == "avg") {
    pooled = sum(samples, {3, 4}) / unsqueeze(rows.count * columns.count, 5);
  } else {
    const Value isUsed = unsqueeze(rows.isUsed & columns.isUsed, 5);
    const Value maxima =
        reduce(Op::ReduceMax, select(isUsed, samples, -std::numeric_limits<double>::infinity()), {3, 4});
    pooled = select(sliceAxis(sliceAxis(isUsed, 3, 0, 1), 4, 0, 1), maxima, 0.0);
  }
  return moveAxis(squeeze(squeeze(pooled, 4), 3), 3, 1);
}

/// int64 [region, bin, place]: the coordinates that each of MaxRoiPool's bins covers along a spatial axis. Short
/// bins repeat their last one, and empty bins hold -1.
Value binCoordinates(const OnnxNode& node, int64_t axis, int64_t bins) {
  const Tensor regions = node.known(node.input(1));
  const auto size = static_cast<float>(node.input(0).dim(2 + axis));
  const auto scale = static_cast<float>(node.real("spatial_scale", 1));
  if (!regions.allFinite()) reject("the regions must be finite");
  checkTable({regions.shape()[0], bins, 2});
  std::vector<std::pair<int64_t, int64_t>> spans;
  int64_t longest = 1;
  for (int64_t at = 0; at < regions.size(); at += 5) {
    // In float32, as other runtimes do: a bin's edge often falls on a whole number.
    const float start = std::round(static_cast<float>(regions.real(at + 2 - axis)) * scale);
    const float end = std::round(static_cast<float>(regions.real(at + 4 - axis)) * scale);
    const float binSize = std::max(end - start + 1, 1.0F) / static_cast<float>(bins);
    const auto place = [&](float offset) {
      return static_cast<int64_t>(std::fmin(std::fmax(start + offset, 0.0F), size));
    };
    for (int64_t bin = 0; bin < bins; ++bin) {
      spans.emplace_back(place(std::floor(static_cast<float>(bin) * binSize)),
                         place(std::ceil(static_cast<float>(bin + 1) * binSize)));
      longest = std::max(longest, spans.back().second - spans.back().first);
    }
  }
  checkTable({regions.shape()[0], bins, longest});
  Ints coordinates;
  for (const auto& [first, end] : spans) {
    for (int64_t i = 0; i < longest; ++i) coordinates.push_back(first < end ? std::min(first + i, end - 1) : -1);
  }
  return reshape(constant(node.graph(), coordinates), {regions.shape()[0], bins, longest});
}

Value maxRoiPool(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value regions = node.input(1);
  requireRegions(x, regions, 5);
  const Shape& bins = node.attribute("pooled_shape").ints;
  if (bins.size() != 2 || std::ranges::min(bins) < 1 || std::ranges::max(bins) > INT16_MAX) {
    reject("pooled_shape must be 2 numbers from 1 to {}", INT16_MAX);
  }
  const Value image = wrapIndices(cast(sliceAxis(regions, 1, 0, 1), DType::I64), x.dim(0));
  const Value rows = unsqueeze(unsqueeze(binCoordinates(node, 0, bins[0]), 2), 4);
  const Value columns = unsqueeze(unsqueeze(binCoordinates(node, 1, bins[1]), 1), 3);
  const Value pixels =
      pixelNumbers(reshape(image, {regions.dim(0), 1, 1, 1, 1}), {rows, columns}, {x.dim(2), x.dim(3)});
  return moveAxis(squeeze(squeeze(reduce(Op::ReduceMax, gather(pixelRows(x), pixels, 0), {3, 4}), 4), 3), 3, 1);
}

struct Box {
  Box(const Tensor& boxes, int64_t number, bool isCentred) {
    for (int64_t axis = 0; axis < 2; ++axis) {
      const auto a = static_cast<float>(boxes.real(4 * number + axis));
      const auto b = static_cast<float>(boxes.real(4 * number + axis + 2));
      low[axis] = isCentred ? a - b / 2 : std::min(a, b);
      high[axis] = isCentred ? a + b / 2 : std::max(a, b);
    }
  }

  float sharedArea(const Box& other) const {
    const auto side = [&](size_t i) {
      return std::max(std::min(high[i], other.high[i]) - std::max(low[i], other.low[i]), 0.0F);
    };
    return side(0) * side(1);
  }

  float intersectionOverUnion(const Box& other) const {
    const float shared = sharedArea(other);
    return shared > 0 ? shared / (sharedArea(*this) + other.sharedArea(other) - shared) : 0;
  }

  std::array<float, 2> low{};
  std::array<float, 2> high{};
};

Value nonMaxSuppression(const OnnxNode& node) {
  const Tensor boxes = node.known(node.input(0));
  const Tensor scores = node.known(node.input(1));
  const Shape& shape = scores.shape();
  if (scores.rank() != 3 || boxes.shape() != Shape{shape[0], shape[2], 4}) {
    reject("it needs boxes [N, B, 4] and scores [N, C, B], but got {} and {}", toString(boxes.shape()),
           toString(shape));
  }
  const auto setting = [&](size_t position, double fallback) {
    return node.hasInput(position) && node.input(position).size() > 0 ? node.knownScalar(position).real(0) : fallback;
  };
  const double limit = setting(2, 0);
  const auto mostOverlap = static_cast<float>(setting(3, 0));
  const double leastScore = setting(4, -std::numeric_limits<double>::infinity());
  const Tensor order = node.known(argSort(node.input(1), 2, true));
  const bool isCentred = node.flag("center_point_box");
  Ints selected;
  for (int64_t line = 0; line < shape[0] * shape[1]; ++line) {
    const int64_t image = line / shape[1];
    std::vector<Box> kept;
    for (int64_t i = 0; i < shape[2] && static_cast<double>(kept.size()) < limit; ++i) {
      const int64_t number = order.integer(line * shape[2] + i);
      const Box box(boxes, image * shape[2] + number, isCentred);
      const auto hides = [&](const Box& better) { return better.intersectionOverUnion(box) > mostOverlap; };
      if (!(scores.real(line * shape[2] + number) > leastScore) || std::ranges::any_of(kept, hides)) continue;
      kept.push_back(box);
      selected.insert(selected.end(), {image, line % shape[1], number});
    }
  }
  return reshape(constant(node.graph(), selected), {std::ssize(selected) / 3, 3});
}

}  // namespace

Operators regionOperators() {
  return {
      {"MaxRoiPool", maxRoiPool, "d-"},
      {"NonMaxSuppression", nonMaxSuppression, "-"},
      {"RoiAlign", roiAlign, "d-"},
  };
}

}  // namespace onnxfit::onnx
