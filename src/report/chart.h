#pragma once

#include "report/history.h"

namespace onnxfit {

/// Curves over the steps of a run, on one pair of axes.
struct Chart {
  struct Line {
    const Curve* curve;
    bool isHeldOut;  ///< A held-out curve has another colour, and a mark at each point.
  };

  std::vector<Line> lines;
  int64_t lastStep = 1;
  bool startsAtZero = true;
  bool isShare = false;  ///< From 0 to 1, shown in per cent.
  int width = 480;
  int height = 220;

  /// An <svg> element, which takes its colours and fonts from the page.
  std::string draw() const;
};

/// With four significant digits, or more where it is a large whole number.
std::string shortNumber(double value);

}  // namespace onnxfit
