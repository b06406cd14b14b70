#pragma once

#include "report/history.h"

namespace onnxfit {

/// A run as one page of HTML, which has no script and refers to no other file.
struct ReportPage {
  using Rows = std::vector<std::pair<std::string, std::string>>;

  std::string title;
  std::string state;  ///< "Finished"
  int64_t step = 0;
  int64_t totalSteps = 0;
  History history;
  Rows facts;
  Rows chosenOptions;
  Rows defaultOptions;

  std::string html() const;
  /// The history that such a page carries, up to a step. Empty for any other text.
  static History historyIn(std::string_view html, int64_t lastStep);
};

}  // namespace onnxfit
