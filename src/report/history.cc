#include "report/history.h"

#include <algorithm>

#include "base/json.h"

namespace onnxfit {
namespace {

using Json = nlohmann::json;

constexpr int kVersion = 1;
constexpr size_t kMostPoints = 200;

template <class Point>
auto fieldsOf(Point& point) {
  return std::tie(point.firstStep, point.lastStep, point.count, point.mean, point.lowest, point.highest, point.last);
}

}  // namespace

void CurvePoint::absorb(const CurvePoint& later) {
  count += later.count;
  mean += (later.mean - mean) * static_cast<double>(later.count) / static_cast<double>(count);
  lowest = std::min(lowest, later.lowest);
  highest = std::max(highest, later.highest);
  lastStep = later.lastStep;
  last = later.last;
}

void Curve::add(int64_t step, double value) {
  if (points.size() >= kMostPoints && points.back().count >= points.front().count) {
    std::vector<CurvePoint> merged;
    for (size_t i = 0; i < points.size(); ++i)
      i % 2 == 0 ? merged.push_back(points[i]) : merged.back().absorb(points[i]);
    points = std::move(merged);
  }
  const CurvePoint point{step, step, 1, value, value, value, value};
  const bool hasRoom = !points.empty() && points.back().count < points.front().count;
  hasRoom ? points.back().absorb(point) : points.push_back(point);
}

CurvePoint Curve::whole() const {
  CurvePoint all = points.at(0);
  for (size_t i = 1; i < points.size(); ++i) all.absorb(points[i]);
  return all;
}

std::string toJson(const History& history) {
  Json curves = Json::object();
  for (const auto& [name, curve] : history) {
    for (const CurvePoint& point : curve.points) curves[name].push_back(fieldsOf(point));
  }
  return Json{{"version", kVersion}, {"curves", curves}}.dump();
}

History historyUpTo(int64_t lastStep, std::string_view json) try {
  const Json saved = parseJson(json);
  if (saved.at("version") != kVersion) return {};
  History history;
  for (const auto& [name, points] : saved.at("curves").items()) {
    for (const Json& fields : points) {
      CurvePoint point;
      fieldsOf(point) = fields.get<std::tuple<int64_t, int64_t, int64_t, double, double, double, double>>();
      if (point.lastStep <= lastStep && point.count > 0) history[name].points.push_back(point);
    }
  }
  return history;
} catch (const Json::exception&) {
  return {};
}

}  // namespace onnxfit
