#include "backends/cpu/direct_tiling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/tile_copy.h"

namespace onnxfit::cpu {
namespace {

using Axes = DirectTiling::Axes;
constexpr size_t kAxes = std::tuple_size_v<Axes>;
constexpr int64_t kLineFloats = 16;

/// The last `count` values, with `first` for the examples and `filler` for the spatial axes that are missing.
Axes toAxes(int64_t first, const Ints& values, size_t count, int64_t filler) {
  Axes axes = {first, filler, filler, filler};
  std::copy_n(values.rbegin(), count, axes.rbegin());
  return axes;
}

int64_t volumeOf(const Axes& axes) { return std::reduce(axes.begin(), axes.end(), int64_t{1}, std::multiplies()); }

int64_t floorDiv(int64_t a, int64_t b) { return a >= 0 ? a / b : -ceilDiv(-a, b); }

}  // namespace

DirectTiling::Image::Image(const Ints& strides)
    : channelStride(strides[1]), strides(toAxes(strides[0], strides, strides.size() - 2, 0)) {}

int64_t DirectTiling::Side::phaseCount() const {
  int64_t count = 1;
  for (const Ints& along : phases) count *= std::ssize(along);
  return count;
}

Axes DirectTiling::Side::phaseAt(int64_t index) const {
  Axes phase{};
  for (size_t axis = kAxes; axis-- > 0; index /= std::ssize(phases[axis]))
    phase[axis] = phases[axis][index % std::ssize(phases[axis])];
  return phase;
}

DirectTiling::DirectTiling(const SlidingWindow& sliding, int64_t groups, bool isBackward)
    : isBackward_(isBackward),
      groups_(groups),
      window_(toAxes(1, sliding.window, sliding.window.size(), 1)),
      strides_(toAxes(1, sliding.strides, sliding.window.size(), 1)),
      dilations_(toAxes(1, sliding.dilations, sliding.window.size(), 1)),
      padding_(toAxes(0, sliding.padding, sliding.window.size(), 0)) {
  const auto sideOf = [&](const Shape& shape, const Axes& steps) {
    return Side{shape[1] / groups, toAxes(shape[0], shape, sliding.window.size(), 1), steps};
  };
  Side input = sideOf(sliding.inputShape, strides_);
  Side output = sideOf(sliding.outputShape, {1, 1, 1, 1});
  for (size_t axis = 0; axis < kAxes; ++axis) {
    const int64_t stride = strides_[axis];
    const int64_t least = floorDiv(-padding_[axis], stride);
    const int64_t most = floorDiv((window_[axis] - 1) * dilations_[axis] - padding_[axis], stride);
    (isBackward ? output : input).origin[axis] = isBackward ? -most : least;
    (isBackward ? output : input).halo[axis] = most - least;
    grid_[axis] = isBackward ? ceilDiv(input.size[axis], stride) : output.size[axis];
    output.phases[axis] = {0};
    // A gradient is also written where no window looks.
    const int64_t period = stride / std::gcd(stride, dilations_[axis]);
    for (int64_t i = 0; i < (isBackward ? stride : std::min(window_[axis], period)); ++i) {
      const int64_t offset = isBackward ? i : i * dilations_[axis] - padding_[axis];
      input.phases[axis].push_back(offset - floorDiv(offset, stride) * stride);
    }
  }
  source_ = std::move(isBackward ? output : input);
  target_ = std::move(isBackward ? input : output);
  // In a channels-last tensor, fewer channels than this would use too little of each cache line.
  constexpr int64_t kFewestChannels = 8;
  bundle_ = std::min(groups, ceilDiv(kFewestChannels, std::min(sources(), targets())));
  chooseBox();
}

// Halves the axis that loses least by it, until all planes fit in the L2 cache and a few of them in L1.
void DirectTiling::chooseBox() {
  constexpr double kMostFloats = 1 << 16;
  constexpr int64_t kMostPixels = 2048;
  const auto planes = static_cast<double>(bundle_ * (sources() * source_.phaseCount() + targets()));
  const auto isSmallEnough = [&] {
    double floats = planes;
    for (size_t axis = 0; axis < kAxes; ++axis) floats *= static_cast<double>(box_[axis] + source_.halo[axis]);
    return volumeOf(box_) == 1 || (floats <= kMostFloats && volumeOf(box_) <= kMostPixels);
  };
  const auto lossOf = [&](int64_t axis) {
    const int64_t overhead = source_.halo[axis] + (axis == kAxes - 1 ? 2 * kLineFloats : 0);
    return box_[axis] == 1 ? INFINITY : static_cast<double>(overhead) / static_cast<double>(box_[axis]);
  };
  for (box_ = grid_; !isSmallEnough();) {
    constexpr Axes kEach = {0, 1, 2, 3};
    int64_t& side = box_[*std::ranges::min_element(kEach, {}, lossOf)];
    side = ceilDiv(side, 2);
  }
  int64_t floats = 1;
  for (size_t axis = kAxes; axis-- > 0;) {
    pitch_[axis] = floats;
    // A plane that large is never chosen, but must not overflow.
    floats = std::min(floats * std::min<int64_t>(box_[axis] + source_.halo[axis], INT32_MAX), int64_t{INT32_MAX});
  }
  // There is room for a last vector, and an odd number of cache lines keeps planes out of each other's cache sets.
  planeStride_ = roundUp(floats, 2 * kLineFloats) + kLineFloats;
}

int64_t DirectTiling::boxesPerGroup() const {
  int64_t count = 1;
  for (size_t axis = 0; axis < kAxes; ++axis) count *= ceilDiv(grid_[axis], box_[axis]);
  return count;
}

DirectTiling::Box DirectTiling::boxAt(int64_t bundle, int64_t index) const {
  Box box{bundle * bundle_, std::min(bundle_, groups_ - bundle * bundle_)};
  for (size_t axis = kAxes; axis-- > 0;) {
    const int64_t count = ceilDiv(grid_[axis], box_[axis]);
    box.corner[axis] = index % count * box_[axis];
    index /= count;
  }
  return box;
}

int64_t DirectTiling::productsPerBox() const {
  return bundle_ * sources() * targets() * volumeOf(window_) * volumeOf(box_);
}

double DirectTiling::multiplyAddsPerProduct(int64_t lanes) const {
  const int64_t row = std::min(roundUp(box_[3], lanes), pitch_[2]);
  const int64_t pixels = roundUp(box_[0] * box_[1] * box_[2] * row, 3 * lanes);
  const Axes& output = isBackward_ ? source_.size : target_.size;
  return static_cast<double>(pixels * boxesPerGroup()) / static_cast<double>(volumeOf(output));
}

double DirectTiling::copiesPerProduct() const {
  const double floats = static_cast<double>(sources() * source_.phaseCount()) * static_cast<double>(planeStride_) +
                        static_cast<double>(targets() * targetPhases() * volumeOf(box_));
  return floats * static_cast<double>(bundle_) / static_cast<double>(productsPerBox());
}

Ints DirectTiling::listVectors(int64_t lanes) const {
  Ints vectors;
  Ints row(kAxes - 1);
  int64_t at = 0;
  do {
    const int64_t start = dot(row, {pitch_[0], pitch_[1], pitch_[2]});
    for (at = std::max(at, start); at < start + box_[3]; at += lanes) vectors.push_back(at);
  } while (advance(row, {box_[0], box_[1], box_[2]}));
  return vectors;
}

std::vector<std::vector<DirectTerm>> DirectTiling::listTerms(const Image& weights) const {
  const Side& input = isBackward_ ? target_ : source_;
  std::vector<std::vector<DirectTerm>> terms(targetPhases());
  Ints tap(kAxes);
  do {
    DirectTerm term{};
    int64_t phase = 0;
    for (size_t axis = 0; axis < kAxes; ++axis) {
      const int64_t offset = tap[axis] * dilations_[axis] - padding_[axis];
      const int64_t shift = floorDiv(offset, strides_[axis]);
      const Ints& phases = input.phases[axis];
      phase =
          phase * std::ssize(phases) + (std::ranges::find(phases, offset - shift * strides_[axis]) - phases.begin());
      term.source += ((isBackward_ ? -shift : shift) - source_.origin[axis]) * pitch_[axis];
      term.weight += tap[axis] * weights.strides[axis];
    }
    term.source += isBackward_ ? 0 : phase * planeStride_;
    terms[isBackward_ ? phase : 0].push_back(term);
  } while (advance(tap, {window_.begin(), window_.end()}));

  const int64_t weightStride = isBackward_ ? weights.strides[0] : weights.channelStride;
  for (std::vector<DirectTerm>& list : terms) {
    for (size_t taps = list.size(), i = taps; i < taps * sources(); ++i) {
      const auto [source, weight] = list[i - taps];
      list.push_back({source + source_.phaseCount() * planeStride_, weight + weightStride});
    }
  }
  return terms;
}

struct DirectTiling::Overlap {
  int64_t inTensor;
  int64_t inPlanes;
  std::array<CopyAxis, kAxes + 1> axes;  ///< From the tensor to the planes.
  bool isWhole;
};

DirectTiling::Overlap DirectTiling::overlapOf(const Side& side, const Image& image, const Box& box, int64_t phase,
                                              int64_t planes) const {
  Overlap overlap{.inTensor = box.firstGroup * side.channels * image.channelStride, .isWhole = true};
  overlap.axes[0] = {box.groups * side.channels, image.channelStride, planes * planeStride_};
  const Axes remainders = side.phaseAt(phase);
  for (size_t axis = 0; axis < kAxes; ++axis) {
    const int64_t start = box.corner[axis] + side.origin[axis];
    const int64_t extent = box_[axis] + side.halo[axis];
    const int64_t first = std::max<int64_t>(start, 0);
    const int64_t end = std::min(start + extent, ceilDiv(side.size[axis] - remainders[axis], side.steps[axis]));
    overlap.inTensor += (first * side.steps[axis] + remainders[axis]) * image.strides[axis];
    overlap.inPlanes += (first - start) * pitch_[axis];
    overlap.axes[axis + 1] = {std::max<int64_t>(end - first, 0), side.steps[axis] * image.strides[axis], pitch_[axis]};
    overlap.isWhole &= end - first == extent;
  }
  return overlap;
}

void DirectTiling::load(const Side& side, float* planes, const float* tensor, const Image& image,
                        const Box& box) const {
  const int64_t phases = side.phaseCount();
  for (int64_t phase = 0; phase < phases; ++phase, planes += planeStride_) {
    Overlap overlap = overlapOf(side, image, box, phase, phases);
    for (int64_t channel = 0; !overlap.isWhole && channel < overlap.axes[0].size; ++channel)
      std::fill_n(planes + channel * phases * planeStride_, planeStride_, 0.0F);
    copyFloats(planes + overlap.inPlanes, tensor + overlap.inTensor, overlap.axes);
  }
}

void DirectTiling::loadSource(float* planes, const float* tensor, const Image& image, const Box& box) const {
  load(source_, planes, tensor, image, box);
}

void DirectTiling::loadTarget(float* planes, const float* tensor, const Image& image, const Box& box) const {
  load(target_, planes, tensor, image, box);
}

void DirectTiling::storeTarget(float* tensor, const Image& image, const float* planes, const Box& box,
                               int64_t phase) const {
  Overlap overlap = overlapOf(target_, image, box, phase, 1);
  for (CopyAxis& axis : overlap.axes) std::swap(axis.from, axis.to);
  copyFloats(tensor + overlap.inTensor, planes + overlap.inPlanes, overlap.axes);
}

}  // namespace onnxfit::cpu
