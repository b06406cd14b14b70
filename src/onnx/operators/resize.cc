// Resize and Upsample, one axis at a time, with all positions and weights worked out at compile time.
#include <algorithm>
#include <cmath>

#include "onnx/operators/families.h"
#include "onnx/operators/interpolation.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

/// How one axis changes.
struct Stretch {
  int64_t axis = 0;
  int64_t from = 0;
  int64_t to = 0;
  double scale = 1;
  double length = 0;  ///< `to` before it was rounded.
  double cropStart = 0;
  double cropEnd = 1;
};

/// An input position that an output position reads.
struct Source {
  int64_t position;
  double weight;
};
/// For each output position. One that lies outside the crop has no sources.
using Sources = std::vector<std::vector<Source>>;

bool isOldForm(const OnnxNode& node) { return node.record().type == "Upsample" || node.opset() < 11; }

/// Exporters pass an empty tensor for an input that they leave out.
std::vector<double> numbersOf(const OnnxNode& node, size_t position) {
  return node.hasInput(position) ? node.known(node.input(position)).reals() : std::vector<double>();
}

std::vector<Stretch> findStretches(const OnnxNode& node, bool crops) {
  const Value x = node.input(0);
  const Ints axes = wrapAxes(node.ints("axes", range(0, x.rank())), x.rank());
  const std::vector<double> sizes = numbersOf(node, 3);
  const std::vector<double> crop = crops ? numbersOf(node, 1) : std::vector<double>();
  std::vector<double> scales =
      node.has("scales") ? node.attribute("scales").reals : numbersOf(node, isOldForm(node) ? 1 : 2);
  if (axes.empty() || (sizes.empty() ? scales : sizes).size() != axes.size())
    reject("it needs a scale or a size for each of {} axes", axes.size());
  if (!crop.empty() && crop.size() != 2 * axes.size()) reject("roi must be {} numbers", 2 * axes.size());

  const std::string policy = node.text("keep_aspect_ratio_policy", "stretch");
  if (policy != "stretch" && policy != "not_larger" && policy != "not_smaller")
    reject("keep_aspect_ratio_policy \"{}\" is not known", policy);
  if (!sizes.empty()) {
    scales = sizes;
    for (size_t i = 0; i < axes.size(); ++i)
      scales[i] = x.dim(axes[i]) == 0 ? 1 : sizes[i] / static_cast<double>(x.dim(axes[i]));
    if (policy != "stretch")
      scales.assign(axes.size(), policy == "not_larger" ? std::ranges::min(scales) : std::ranges::max(scales));
  }
  std::vector<Stretch> stretches;
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t from = x.dim(axes[i]);
    const double length = !sizes.empty() && policy == "stretch" ? sizes[i] : scales[i] * static_cast<double>(from);
    if (!(scales[i] > 0 && length <= INT32_MAX) || (from == 0 && length != 0) ||
        std::ranges::count(axes, axes[i]) > 1) {
      reject("cannot resize axis {} from {} to {}", axes[i], from, length);
    }
    // Scales are float32, in which 10 * 0.7 is 7.
    const auto to = static_cast<int64_t>(sizes.empty() ? static_cast<float>(length) : std::round(length));
    const Stretch stretch{
        axes[i], from, to, scales[i], length, crop.empty() ? 0 : crop[i], crop.empty() ? 1 : crop[axes.size() + i]};
    if (stretch.scale != 1 || stretch.cropStart != 0 || stretch.cropEnd != 1) stretches.push_back(stretch);
  }
  // ONNX Runtime and PyTorch copy a tensor whose shape stays, even if a scale is a little over 1.
  const auto keepsLength = [](const Stretch& stretch) { return stretch.to == stretch.from; };
  if (!crops && std::ranges::all_of(stretches, keepsLength)) stretches.clear();
  return stretches;
}

/// The coordinate in the input of an output position.
double sourceCoordinate(const std::string& transform, const Stretch& stretch, double position) {
  const auto from = static_cast<double>(stretch.from);
  // ONNX's reference aligns with the length before it was rounded. ONNX Runtime and PyTorch take the real one.
  const auto last = static_cast<double>(stretch.to - 1);
  const double centred = (position + 0.5) / stretch.scale - 0.5;
  if (transform == "half_pixel") return centred;
  if (transform == "half_pixel_symmetric")
    return centred + from / 2 * (1 - static_cast<double>(stretch.to) / stretch.length);
  if (transform == "pytorch_half_pixel") return stretch.to > 1 ? centred : 0;
  if (transform == "tf_half_pixel_for_nn") return centred + 0.5;
  if (transform == "asymmetric") return position / stretch.scale;
  if (transform == "align_corners") return stretch.to > 1 ? position * (from - 1) / last : 0;
  if (transform != "tf_crop_and_resize") reject("coordinate_transformation_mode \"{}\" is not known", transform);
  const double progress = stretch.to > 1 ? position / last : 0.5;
  return std::lerp(stretch.cropStart, stretch.cropEnd, progress) * (from - 1);
}

int64_t nearestPosition(const OnnxNode& node, const Stretch& stretch, double exact) {
  const std::string oldRounding = stretch.scale < 1 ? "ceil" : "floor";
  const std::string rounding = isOldForm(node) ? oldRounding : node.text("nearest_mode", "round_prefer_floor");
  // Rounding to float32 puts a coordinate that should be a tie back on it.
  const double coordinate = static_cast<float>(exact);
  if (rounding == "floor") return std::llround(std::floor(coordinate));
  if (rounding == "ceil") return std::llround(std::ceil(coordinate));
  if (rounding == "round_prefer_ceil") return std::llround(std::floor(coordinate + 0.5));
  if (rounding != "round_prefer_floor") reject("nearest_mode \"{}\" is not known", rounding);
  return std::llround(std::ceil(coordinate - 0.5));
}

/// The positions under a linear or cubic filter. Antialiasing widens it by as much as the axis shrinks.
std::vector<Source> filterAround(const OnnxNode& node, const Stretch& stretch, double coordinate, bool isCubic) {
  const double width = node.flag("antialias") ? std::max(1 / stretch.scale, 1.0) : 1;
  const double radius = isCubic ? 2 * width : width;
  const double a = node.real("cubic_coeff_a", -0.75);
  const bool excludesOutside = node.flag("exclude_outside");
  std::vector<Source> sources;
  double total = 0;
  for (int64_t at = std::llround(std::floor(coordinate - radius)) + 1; static_cast<double>(at) < coordinate + radius;
       ++at) {
    const double distance = std::abs(static_cast<double>(at) - coordinate) / width;
    const double cubic = distance < 1 ? cubicNear(distance, a) : cubicFar(distance, a);
    const double weight = isCubic ? cubic : 1 - distance;
    const int64_t position = std::clamp<int64_t>(at, 0, stretch.from - 1);
    if (weight == 0 || (excludesOutside && position != at)) continue;
    if (sources.empty() || sources.back().position != position) sources.push_back({position, 0});
    sources.back().weight += weight;
    total += weight;
  }
  for (Source& source : sources) source.weight /= total;
  return sources;
}

Sources findSources(const OnnxNode& node, const std::string& transform, const Stretch& stretch) {
  const std::string mode = node.text("mode", "nearest");
  if (mode != "nearest" && mode != "linear" && mode != "bilinear" && mode != "cubic")
    reject("mode \"{}\" is not known", mode);
  constexpr int64_t kNumbersPerPosition = 8;
  checkTable({std::max(stretch.from, stretch.to), kNumbersPerPosition});
  Sources sources(stretch.to);
  for (int64_t i = 0; i < stretch.to; ++i) {
    const double coordinate = sourceCoordinate(transform, stretch, static_cast<double>(i));
    if (transform == "tf_crop_and_resize" && !(coordinate >= 0 && coordinate <= static_cast<double>(stretch.from - 1)))
      continue;
    if (mode == "nearest") {
      sources[i] = {{std::clamp<int64_t>(nearestPosition(node, stretch, coordinate), 0, stretch.from - 1), 1}};
    } else {
      sources[i] = filterAround(node, stretch, coordinate, mode == "cubic");
    }
  }
  return sources;
}

/// Whether every input position is just copied the same number of times.
bool onlyRepeats(const Stretch& stretch, const Sources& sources) {
  if (stretch.to == 0 || stretch.to % stretch.from != 0) return false;
  for (int64_t i = 0; i < stretch.to; ++i) {
    if (sources[i].size() != 1 || sources[i][0].position != i / (stretch.to / stretch.from)) return false;
  }
  return true;
}

Value repeatElements(Value x, const Ints& repeats) {
  Shape once;
  Shape repeated;
  Shape result;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    once.push_back(x.dim(axis));
    repeated.push_back(x.dim(axis));
    result.push_back(x.dim(axis) * repeats[axis]);
    if (repeats[axis] == 1) continue;
    once.push_back(1);
    repeated.push_back(repeats[axis]);
  }
  return reshape(broadcast(reshape(x, once), repeated), result);
}

/// A vector of numbers that lies along an axis of `x`.
Value along(Value x, int64_t axis, DType dtype, const std::vector<double>& numbers) {
  return constant(x.graph(),
                  Tensor::ofReals({dtype, replaced(Shape(x.rank(), 1), axis, std::ssize(numbers))}, numbers));
}

/// One gather for every output's first source, one for every second, and so on.
Value weightedSum(Value x, int64_t axis, const Sources& sources) {
  size_t most = 1;
  for (const auto& list : sources) most = std::max(most, list.size());
  checkTurns(static_cast<int64_t>(most));
  Value result;
  for (size_t n = 0; n < most; ++n) {
    Ints positions;
    std::vector<double> weights;
    for (const auto& list : sources) {
      positions.push_back(n < list.size() ? list[n].position : -1);
      weights.push_back(n < list.size() ? list[n].weight : 0);
    }
    const Value picked = gather(x, constant(x.graph(), positions), axis);
    const Value term = most == 1 ? picked : picked * along(x, axis, x.dtype(), weights);
    result = result ? result + term : term;
  }
  return result;
}

Value extrapolate(Value y, int64_t axis, const Sources& sources, double value) {
  std::vector<double> isOutside;
  for (const auto& list : sources) isOutside.push_back(list.empty() ? 1 : 0);
  return std::ranges::count(isOutside, 1) == 0 ? y : select(along(y, axis, DType::Bool, isOutside), value, y);
}

Value resize(const OnnxNode& node) {
  const Value x = node.input(0);
  // Each of these settings is read where a mode needs it. Exporters write them for all modes, and for axes that stay.
  node.ignore({"mode", "nearest_mode", "antialias", "cubic_coeff_a", "exclude_outside", "extrapolation_value"});
  if (!isOldForm(node)) node.ignoreInputs({1});
  const std::string transform =
      isOldForm(node) ? "asymmetric" : node.text("coordinate_transformation_mode", "half_pixel");
  Ints repeats(x.rank(), 1);
  std::map<int64_t, Sources> gathered;
  for (const Stretch& stretch : findStretches(node, transform == "tf_crop_and_resize")) {
    Sources sources = stretch.from == 0 ? Sources() : findSources(node, transform, stretch);
    if (onlyRepeats(stretch, sources)) {
      repeats[stretch.axis] = stretch.to / stretch.from;
    } else {
      gathered[stretch.axis] = std::move(sources);
    }
  }
  // Convolutions keep channels last, and there a gather copies whole pixels instead of single numbers.
  const bool movesChannels = x.rank() > 3 && x.dim(1) >= 8 && !gathered.contains(1) && gathered.contains(x.rank() - 1);
  const bool rounds = !isFloat(x.dtype()) && node.text("mode", "nearest") != "nearest";
  Value y = movesChannels ? moveAxis(x, 1, x.rank() - 1) : x;
  if (rounds) y = cast(y, byteSize(x.dtype()) <= 2 ? DType::F32 : DType::F64);
  // Gathers along an inner axis copy the shortest runs, so they come when the tensor is smallest.
  std::vector<std::pair<int64_t, Sources>> inOrder(gathered.begin(), gathered.end());
  if (!inOrder.empty() && std::ssize(inOrder.back().second) > x.dim(inOrder.back().first))
    std::ranges::reverse(inOrder);
  for (const auto& [axis, sources] : inOrder) {
    const int64_t place = movesChannels && axis > 1 ? axis - 1 : axis;
    // The weights of later axes add up to 1, so they leave extrapolated values as they are.
    y = extrapolate(weightedSum(y, place, sources), place, sources, node.real("extrapolation_value", 0));
  }
  if (rounds) y = cast(apply(Op::Round, {y}), x.dtype());
  return repeatElements(movesChannels ? moveAxis(y, x.rank() - 1, 1) : y, repeats);
}

}  // namespace

Operators resizeOperators() {
  return {
      {"Resize", resize, "p-"},
      {"Upsample", resize, "p-"},
  };
}

}  // namespace onnxfit::onnx
