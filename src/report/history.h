// A run's curves, in a size that does not grow with its length.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace onnxfit {

/// The names of the curves, which are also their tags in TensorBoard.
inline constexpr const char* kLossCurve = "train/loss";
inline constexpr const char* kExamplesCurve = "train/examples";
inline constexpr const char* kRateCurve = "train/lr";
inline constexpr const char* kGradientNormCurve = "train/gradient_norm";
inline constexpr const char* kHeldOutLossCurve = "eval/loss";
inline constexpr const char* kAccuracyCurve = "eval/accuracy";
inline constexpr const char* kThroughputCurve = "system/examples_per_second";
inline constexpr const char* kSecondsCurve = "system/step_seconds";
inline constexpr const char* kMemoryCurve = "system/memory_mb";

/// The values of some neighbouring steps.
struct CurvePoint {
  int64_t firstStep = 0;
  int64_t lastStep = 0;
  int64_t count = 0;
  double mean = 0;
  double lowest = 0;
  double highest = 0;
  double last = 0;

  void absorb(const CurvePoint& later);
};

/// A value for each step at first. Whenever there are too many points, neighbours merge.
struct Curve {
  std::vector<CurvePoint> points;

  void add(int64_t step, double value);
  /// All the points as one.
  CurvePoint whole() const;
};

/// By name. No curve is empty.
using History = std::map<std::string, Curve>;

std::string toJson(const History& history);
/// Parses the output of `toJson`, up to `lastStep`. Empty if the text is anything else.
History historyUpTo(int64_t lastStep, std::string_view json);

}  // namespace onnxfit
