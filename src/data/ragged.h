// Arrays whose examples differ in length, kept as flat values and offsets.
#pragma once

#include <set>
#include <span>
#include <vector>

#include "base/tensor.h"

namespace onnxfit {

/// Example i has the elements from offsets[i] up to the next offset, in each of the arrays `values`.
struct RaggedGroup {
  std::string offsets;
  std::set<std::string> values;
  bool hasLastOffset;  ///< The end of the last example is listed too.

  bool contains(const std::string& name) const { return name == offsets || values.contains(name); }
  int64_t examples(const NamedTensors& arrays) const { return arrays.at(offsets).size() - (hasLastOffset ? 1 : 0); }

  /// Rejects offsets that do not divide the values into examples.
  void check(const NamedTensors& arrays) const;
  /// The group's arrays for these examples. Zeros that belong to no example come before the first offset. They round
  /// the length up to one of a few, so that batches share executables.
  NamedTensors batch(const NamedTensors& arrays, std::span<const int64_t> examples) const;
  void prefetch(const NamedTensors& arrays, std::span<const int64_t> examples) const;
};

using RaggedGroups = std::vector<RaggedGroup>;

}  // namespace onnxfit
