// Keeping infinities and NaN out of the States, with ordinary nodes that fuse into the updates.
#pragma once

#include <span>

#include "ir/graph.h"

namespace onnxfit {

/// A bool scalar.
Value allFinite(Value x);
/// Below this size, neither a gradient's square nor its update at this rate can overflow. 0 if the rate alone can.
Value gradientLimit(Value rate);

/// The condition on which a step changes anything, and what it has held back.
class UpdateGuard {
 public:
  /// Nodes run in about the order in which they were made. So make the condition as early as it can be known, or every
  /// update will wait for it.
  explicit UpdateGuard(Value condition);

  void alsoRequire(Value condition);
  Value proceeds() const { return proceeds_; }

  /// Makes a weight's `updates`, and those of its moments, keep the `old` values in each element where one of them is
  /// not finite, and everywhere unless the step proceeds. Where `isUnused`, if given, that is no fault.
  void protect(const std::string& weight, std::span<NamedValue> updates, std::span<const Value> old, Value isUnused);
  /// The gradient, with zeros where it reaches the limit, and everywhere unless the step proceeds.
  Value screen(const std::string& weight, Value gradient, Value limit);
  /// A bool scalar on which a weight's update may depend instead: the step proceeds, and `condition` holds.
  Value gate(const std::string& weight, Value condition);

  /// A float32 scalar that is above 0 if any of this weight's update was held back. Null if it has none.
  Value faultsOf(const std::string& weight) const { return faults_.contains(weight) ? faults_.at(weight) : Value(); }

 private:
  Value proceeds_;
  std::map<std::string, Value> faults_;
};

}  // namespace onnxfit
