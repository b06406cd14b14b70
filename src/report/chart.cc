#include "report/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace onnxfit {
namespace {

constexpr double kLeftMargin = 58;
constexpr double kRightMargin = 22;
constexpr double kTopMargin = 12;
constexpr double kBottomMargin = 26;

/// Maps a range of values to one of pixels.
struct Axis {
  double low;
  double high;
  double firstPixel;
  double lastPixel;

  double pixelOf(double value) const { return firstPixel + (value - low) / (high - low) * (lastPixel - firstPixel); }

  /// 1, 2 or 5 times a power of ten, so that ticks are at least this far apart.
  double interval(double pixels) const {
    const double least = (high - low) * pixels / std::abs(lastPixel - firstPixel);
    const double power = std::pow(10, std::floor(std::log10(least)));
    return power * (least <= power ? 1 : least <= 2 * power ? 2 : least <= 5 * power ? 5 : 10);
  }

  std::vector<double> ticks(double interval) const {
    constexpr double kSlack = 1e-6;
    std::vector<double> values;
    for (int64_t i = std::llround(std::ceil(low / interval - kSlack));
         static_cast<double>(i) <= high / interval + kSlack; ++i) {
      values.push_back(static_cast<double>(i) * interval);
    }
    return values;
  }
};

/// The range of the chart's values, which is never empty, nor too narrow for its labels to differ.
std::pair<double, double> valueRange(const Chart& chart) {
  CurvePoint all = chart.lines.at(0).curve->whole();
  for (const Chart::Line& line : chart.lines) all.absorb(line.curve->whole());
  const double low = chart.startsAtZero ? std::min(all.lowest, 0.0) : all.lowest;
  const double size = std::max(std::abs(low), std::abs(all.highest));
  if (size < 1e-30) return {0, 1};
  if (all.highest - low >= size / 50) return {low, all.highest};
  return {low - size / 50, chart.isShare ? std::min(all.highest + size / 50, 1.0) : all.highest + size / 50};
}

std::string labelOf(double value, bool isShare) {
  return isShare ? shortNumber(100 * value) + "%" : shortNumber(value);
}

std::string drawLine(const Chart::Line& line, const Axis& x, const Axis& y, bool isShare) {
  constexpr size_t kMostMarks = 40;
  const std::vector<CurvePoint>& points = line.curve->points;
  const bool hasMarks = points.size() <= (line.isHeldOut ? kMostMarks : 1);
  std::string means;
  std::string tops;
  std::string bottoms;
  std::string marks;
  for (const CurvePoint& point : points) {
    const double left = x.pixelOf((static_cast<double>(point.firstStep) + static_cast<double>(point.lastStep)) / 2);
    const auto place = [&](double value) { return fmt::format("{:.1f},{:.1f} ", left, y.pixelOf(value)); };
    means += place(point.mean);
    tops += place(point.highest);
    bottoms.insert(0, place(point.lowest));
    if (!hasMarks) continue;
    marks += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3.5"><title>Step {}: {}</title></circle>)", left,
                         y.pixelOf(point.mean), point.lastStep, labelOf(point.mean, isShare));
  }
  const std::string band = points[0].count > 1 ? fmt::format(R"(<polygon points="{}{}"/>)", tops, bottoms) : "";
  return fmt::format("<g class=\"{}\">{}<polyline points=\"{}\"/>{}</g>\n", line.isHeldOut ? "held-out" : "training",
                     band, means, marks);
}

}  // namespace

std::string shortNumber(double value) {
  const double size = std::abs(value);
  if (size < 1000 || size >= 1e9) return fmt::format("{:.4g}", value);
  std::string digits = fmt::format("{:.0f}", size);
  for (int64_t at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return value < 0 ? "-" + digits : digits;
}

std::string Chart::draw() const {
  const Axis x{0, static_cast<double>(std::max<int64_t>(lastStep, 1)), kLeftMargin, width - kRightMargin};
  const auto [low, high] = valueRange(*this);
  Axis y{low, high, height - kBottomMargin, kTopMargin};
  const double interval = y.interval(32);
  y.low = std::floor(low / interval) * interval;
  y.high = std::ceil(high / interval) * interval;

  std::string svg = fmt::format("<svg viewBox=\"0 0 {} {}\" role=\"img\">\n", width, height);
  for (const double value : y.ticks(interval)) {
    svg += fmt::format(R"(<path d="M{0} {1:.1f}H{2}"/><text x="{3}" y="{1:.1f}" dy="4" text-anchor="end">{4}</text>)",
                       x.firstPixel, y.pixelOf(value), x.lastPixel, x.firstPixel - 8, labelOf(value, isShare));
  }
  for (const double step : x.ticks(std::max(x.interval(64), 1.0))) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", x.pixelOf(step), height - 6,
                       step == 0 ? "step 0" : shortNumber(step));
  }
  for (const Line& line : lines) svg += drawLine(line, x, y, isShare);
  return svg + "</svg>";
}

}  // namespace onnxfit
