#include "backends/cpu/patches.h"

#include <algorithm>

namespace onnxfit::cpu {
namespace {

/// With axes of `filler` in front, to make three.
std::array<int64_t, 3> spatialAxes(const Ints& values, size_t count, int64_t filler) {
  std::array<int64_t, 3> axes = {filler, filler, filler};
  std::copy_n(values.rbegin(), count, axes.rbegin());
  return axes;
}

/// The range of outputs for which `taps` elements from `offset` on all lie inside an input.
std::pair<int64_t, int64_t> insideRange(int64_t offset, int64_t taps, int64_t stride, int64_t input) {
  return {ceilDiv(std::max<int64_t>(-offset, 0), stride),
          ceilDiv(std::max<int64_t>(input - offset - taps + 1, 0), stride)};
}

}  // namespace

Patches::Patches(const SlidingWindow& sliding, int64_t groups)
    : examples_(sliding.inputShape[0]), channels_(sliding.inputShape[1]) {
  const size_t rank = sliding.window.size();
  input_ = spatialAxes(sliding.inputShape, rank, 1);
  output_ = spatialAxes(sliding.outputShape, rank, 1);
  strides_ = spatialAxes(sliding.strides, rank, 1);
  const Axes window = spatialAxes(sliding.window, rank, 1);
  const Axes dilations = spatialAxes(sliding.dilations, rank, 1);
  const Axes padding = spatialAxes(sliding.padding, rank, 0);
  isPointwise_ = window == Axes{1, 1, 1} && strides_ == window && padding == Axes{} && input_ == output_;
  for (size_t axis = 0; axis < window.size(); ++axis) {
    std::tie(firstInside_[axis], endInside_[axis]) =
        insideRange(-padding[axis], (window[axis] - 1) * dilations[axis] + 1, strides_[axis], input_[axis]);
  }
  runTaps_ = groups == 1 && dilations[2] == 1 ? window[2] : 1;
  runLength_ = runTaps_ * channels_ / groups;
  const Shape runs = {window[0], window[1], window[2] / runTaps_};
  Ints tap(runs.size());
  do {
    Run& run = runs_.emplace_back();
    for (size_t axis = 0; axis < tap.size(); ++axis) run.offset[axis] = tap[axis] * dilations[axis] - padding[axis];
    std::tie(run.firstWhole, run.endWhole) = insideRange(run.offset[2], runTaps_, strides_[2], input_[2]);
  } while (advance(tap, runs));
}

// A row's pieces come from left to right. `clear(row, rows)` comes first for rows that may see padding.
template <class Clear, class Visit>
void Patches::forEachPiece(Block part, const Clear& clear, const Visit& visit) const {
  const int64_t firstRun = part.firstColumn / runLength_;
  const int64_t endRun = ceilDiv(part.firstColumn + part.columns, runLength_);
  const int64_t line = part.firstRow / output_[2];
  int64_t example = line / output_[1] / output_[0];
  Axes at = {line / output_[1] % output_[0], line % output_[1], part.firstRow % output_[2]};
  for (int64_t row = 0; row < part.rows;) {
    const int64_t first = at[2];
    const int64_t end = std::min(output_[2], first + part.rows - row);
    const auto isInside = [&](size_t axis) { return at[axis] >= firstInside_[axis] && at[axis] < endInside_[axis]; };
    if (!isInside(0) || !isInside(1)) {
      clear(row, end - first);
    } else {
      const int64_t left = std::clamp(firstInside_[2], first, end);
      const int64_t right = std::clamp(endInside_[2], left, end);
      clear(row, left - first);
      clear(row + right - first, end - right);
    }
    for (int64_t i = firstRun; i < endRun; ++i) {
      const auto& [offset, firstWhole, endWhole] = runs_[i];
      const int64_t z = at[0] * strides_[0] + offset[0];
      const int64_t y = at[1] * strides_[1] + offset[1];
      if (z < 0 || z >= input_[0] || y < 0 || y >= input_[1]) continue;
      const int64_t start = ((example * input_[0] + z) * input_[1] + y) * input_[2] + offset[2];
      const int64_t column = i * runLength_ - part.firstColumn;
      const auto take = [&](int64_t x, int64_t pixels, int64_t from, int64_t to) {
        from = std::max(from, -column);
        to = std::min({to, runLength_, part.columns - column});
        if (pixels > 0 && from < to)
          visit(Piece{row + x - first, column + from, (start + x * strides_[2]) * channels_ + from, pixels, to - from});
      };
      const int64_t left = std::clamp(firstWhole, first, end);
      const int64_t right = std::clamp(endWhole, left, end);
      take(left, right - left, 0, runLength_);
      for (int64_t x = left > first ? first : right; runTaps_ > 1 && x < end; x = x + 1 == left ? right : x + 1) {
        const int64_t seen = x * strides_[2] + offset[2];
        take(x, 1, std::max<int64_t>(-seen, 0) * channels_, (input_[2] - seen) * channels_);
      }
    }
    row += end - first;
    at[2] = 0;
    if (++at[1] < output_[1]) continue;
    at[1] = 0;
    if (++at[0] < output_[0]) continue;
    at[0] = 0;
    ++example;
  }
}

void Patches::gather(float* to, int64_t stride, const float* source, Block part) const {
  forEachPiece(
      part, [&](int64_t row, int64_t rows) { std::fill_n(to + row * stride, rows * stride, 0.0F); },
      [&](const Piece& piece) {
        tiles_.copyRows(to + piece.row * stride + piece.column, stride,
                        {source + piece.source, strides_[2] * channels_, 1}, piece.pixels, piece.length);
      });
}

void Patches::scatterAdd(float* target, const float* from, int64_t stride, Block part) const {
  forEachPiece(
      part, [](int64_t /*row*/, int64_t /*rows*/) {},
      [&](const Piece& piece) {
        tiles_.addRows(target + piece.source, strides_[2] * channels_,
                       {from + piece.row * stride + piece.column, stride, 1}, piece.pixels, piece.length);
      });
}

}  // namespace onnxfit::cpu
