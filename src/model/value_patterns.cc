#include "model/value_patterns.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>
#include <set>
#include <utility>

#include "base/measures.h"

namespace onnxfit {
namespace {

using Line = std::vector<double>;

constexpr double kTolerance = 2e-2;  // Allows for a table rounded to bfloat16.

double peakOf(const Line& line) {
  double peak = 0;
  for (const double x : line) peak = std::max(peak, std::abs(x));
  return peak;
}

/// Samples of a sine wave at any even spacing obey x[p + step] + x[p - step] = c x[p]. Returns c, if the line obeys
/// that but for a few places, such as where the cosines end and the sines begin.
std::optional<double> waveConstant(const Line& x, size_t step) {
  const double peak = peakOf(x);
  Line ratios;
  for (size_t p = step; p + step < x.size(); ++p) {
    if (std::abs(x[p]) > 0.3 * peak) ratios.push_back((x[p + step] + x[p - step]) / x[p]);
  }
  if (ratios.empty()) return std::nullopt;
  std::ranges::sort(ratios);
  const double c = ratios[ratios.size() / 2];
  int obeyed = 0;
  int broken = 0;
  for (size_t p = step; p + step < x.size(); ++p) {
    if (std::max({std::abs(x[p - step]), std::abs(x[p]), std::abs(x[p + step])}) < kTolerance * peak) continue;
    ++(std::abs(x[p + step] + x[p - step] - c * x[p]) < kTolerance * peak ? obeyed : broken);
  }
  return obeyed >= 2 && obeyed >= 2 * broken && std::abs(c) < 2 + kTolerance ? std::optional(c) : std::nullopt;
}

/// Whether the lines are waves of several frequencies. A window leaves some lines empty, and so does the sine of 0.
bool areWaves(const std::vector<Line>& lines, size_t step) {
  double peak = 0;
  for (const Line& line : lines) peak = std::max(peak, peakOf(line));
  Line constants;
  size_t filled = 0;
  for (const Line& line : lines) {
    if (!(peakOf(line) > 1e-3 * peak)) continue;
    ++filled;
    if (const std::optional<double> c = waveConstant(line, step)) constants.push_back(*c);
    if (5 * (filled - constants.size()) > lines.size()) return false;
  }
  if (constants.size() < 4 || 5 * constants.size() < 4 * filled) return false;
  return std::ranges::max(constants) - std::ranges::min(constants) > 0.5;
}

/// Whether a line rises to its peak and then falls, without going below `floor`.
bool isBump(const Line& line, double floor) {
  const auto top = std::ranges::max_element(line);
  return std::ranges::all_of(line, [&](double x) { return x >= floor; }) && std::is_sorted(line.begin(), top) &&
         std::is_sorted(top, line.end(), std::greater());
}

bool hasBandsAlong(const Tensor& value, int64_t axis) {
  int64_t lastCentre = 0;
  int64_t bands = 0;
  int64_t filled = 0;
  for (int64_t place = 0; place < value.size() / value.shape()[axis]; ++place) {
    const Line band = lineOf(value, axis, place);
    if (!isBump(band, 0)) return false;
    // Low bands may fall between two frequencies.
    if (peakOf(band) == 0) continue;
    const int64_t centre = std::ranges::max_element(band) - band.begin();
    if (centre < std::exchange(lastCentre, centre)) return false;
    ++bands;
    filled += std::ranges::count_if(band, [&](double x) { return x > 0 && x < band[centre]; });
  }
  return bands >= 4 && filled >= bands / 2 && filled + bands <= value.size() / 2;
}

}  // namespace

Ints longAxesOf(const Tensor& value) {
  Ints axes = range(0, value.rank());
  std::erase_if(axes, [&](int64_t axis) { return value.shape()[axis] <= 1; });
  return axes;
}

Ints spreadBelow(int64_t size, int64_t count) {
  Ints numbers = range(0, std::min(size, count));
  if (size <= count) return numbers;
  for (int64_t& number : numbers) {
    number =
        static_cast<int64_t>(std::fmod(static_cast<double>(number) * std::numbers::phi, 1) * static_cast<double>(size));
  }
  return numbers;
}

std::vector<double> lineOf(const Tensor& value, int64_t axis, int64_t place, int64_t longest) {
  const int64_t length = value.shape()[axis];
  const int64_t stride = elementCount(value.shape(), axis + 1, value.rank());
  const int64_t first = place / stride * length * stride + place % stride;
  Line line(std::min(length, longest));
  for (int64_t i = 0; i < std::ssize(line); ++i) line[i] = value.real(first + i * stride);
  return line;
}

bool isZerosAndOnes(const Tensor& value) {
  for (int64_t i = 0; i < value.size(); ++i) {
    if (value.real(i) != 0 && value.real(i) != 1) return false;
  }
  return !isUniform(value);
}

bool looksLikeMask(const Tensor& value) {
  std::set<double> seen;
  for (int64_t i = 0; i < value.size() && seen.size() <= 2; ++i) {
    if (std::isinf(value.real(i)) || value.real(i) <= -1e4) return true;
    seen.insert(value.real(i));
  }
  return seen.size() == 2 && seen.contains(0) && (seen.contains(1) || *seen.begin() <= -100);
}

bool looksComputed(const Tensor& value) {
  const auto holdsFrom = [&](int64_t first, const auto& rule) {
    for (int64_t i = first; i < value.size(); ++i) {
      if (!rule(i)) return false;
    }
    return true;
  };
  const auto step = [&](int64_t i) { return value.real(i) - value.real(i - 1); };
  const auto growth = [&](int64_t i) { return std::log(value.real(i) / value.real(i - 1)); };
  const auto isSteady = [&](const auto& change) {
    return holdsFrom(2, [&](int64_t i) { return std::abs(change(i) - change(1)) < 0.02 * std::abs(change(1)); });
  };
  // Unless the number of heads is a power of two, ALiBi joins two progressions of such numbers.
  const auto isRootOfHalf = [&](int64_t i) { return std::abs(std::remainder(8 * std::log2(value.real(i)), 1)) < 1e-4; };
  if (value.size() < 4 || isUniform(value)) return false;
  return holdsFrom(0, [&](int64_t i) { return std::fmod(value.real(i), 0.5) == 0; }) || holdsFrom(0, isRootOfHalf) ||
         isSteady(step) || isSteady(growth);
}

bool isRamp(const Tensor& value) {
  const Ints axes = longAxesOf(value);
  if (axes.empty() || axes.size() > 2 || value.shape()[axes.back()] < 4) return false;
  const Line line = lineOf(value, axes.back(), 0);
  const double step = (line.back() - line.front()) / static_cast<double>(line.size() - 1);
  for (int64_t i = 0; i < value.size(); ++i) {
    const double expected = line[0] + step * static_cast<double>(i % std::ssize(line));
    if (!(std::abs(value.real(i) - expected) < kTolerance * std::abs(step))) return false;
  }
  return true;
}

bool looksSinusoidal(const Tensor& value) {
  const auto longAxis = std::ranges::find_if(value.shape(), [](int64_t size) { return size > 1; });
  if (longAxis == value.shape().end() || *longAxis < 6 || *longAxis == value.size() || isUniform(value)) return false;
  const int64_t rows = std::min<int64_t>(*longAxis, 64);
  const int64_t columns = value.size() / *longAxis;
  double peak = 0;
  bool oscillates = false;  // A straight line obeys the rule too, with c = 2.
  for (int64_t column = 0; column < columns; ++column) {
    const auto at = [&](int64_t row) { return value.real(row * columns + column); };
    // The first row is left out, since it may be a padding row.
    double along = 0;
    double norm = 1e-30;
    for (int64_t row = 2; row + 1 < rows; ++row) {
      along += (at(row + 1) + at(row - 1)) * at(row);
      norm += at(row) * at(row);
    }
    oscillates |= norm > 0.1 && along / norm < 1.9;
    for (int64_t row = 2; row + 1 < rows; ++row) {
      if (std::abs(at(row + 1) + at(row - 1) - along / norm * at(row)) > kTolerance) return false;
      peak = std::max(peak, std::abs(at(row)));
    }
  }
  return oscillates && peak > 0.5 && peak < 2;
}

// A window scales each point in time, so it leaves the waves along the frequencies whole. A step of 2 is for sines and
// cosines that take turns.
bool isFourierBasis(const Tensor& value) {
  constexpr int64_t kLines = 24;
  constexpr int64_t kLongestLine = 64;
  for (const int64_t axis : longAxesOf(value)) {
    if (value.shape()[axis] < 6) continue;
    std::vector<Line> lines;
    for (const int64_t place : spreadBelow(value.size() / value.shape()[axis], kLines)) {
      lines.push_back(lineOf(value, axis, place, kLongestLine));
      if (!std::ranges::all_of(lines.back(), [](double x) { return std::isfinite(x); })) return false;
    }
    if (areWaves(lines, 1) || areWaves(lines, 2)) return true;
  }
  return false;
}

bool isMelBasis(const Tensor& value) {
  const Ints axes = longAxesOf(value);
  // The first band never covers the last frequency. Seeing that spares a learned matrix the search.
  if (axes.size() != 2 || value.real(value.shape()[axes[1]] - 1) != 0) return false;
  return hasBandsAlong(value, axes[0]) || hasBandsAlong(value, axes[1]);
}

bool isWindow(const Tensor& value) {
  if (!hasOneLongAxis(value) || value.size() < 5) return false;
  const Line line = value.reals();
  const double peak = peakOf(line);
  // Blackman's ends are a rounding below zero.
  if (!isBump(line, -1e-6 * peak) || std::set(line.begin(), line.end()).size() < 3) return false;
  const auto isSymmetricFrom = [&](int first) {
    return std::equal(line.begin() + first, line.end(), line.rbegin(),
                      [&](double a, double b) { return std::abs(a - b) < 1e-3 * peak; });
  };
  return std::ranges::min(line) < 0.9 * peak && (isSymmetricFrom(0) || isSymmetricFrom(1));
}

}  // namespace onnxfit
