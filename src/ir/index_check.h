#pragma once

#include <optional>

#include "ir/graph.h"

namespace onnxfit {

/// The rule of a CheckIndex node, and the error for breaking it, shared by everything that applies it.
class IndexCheck {
 public:
  explicit IndexCheck(const Node& node);

  bool accepts(int64_t index) const { return (index >= low_ && index < high_) || index == except_; }
  /// What is wrong with `index`, where, and what to do about it.
  std::string complaint(int64_t index) const;
  /// Throws a UserError unless the index is accepted.
  void check(int64_t index) const;

 private:
  int64_t low_;
  int64_t high_;
  std::optional<int64_t> except_;
  std::string noun_;
  std::string origin_;
};

}  // namespace onnxfit
