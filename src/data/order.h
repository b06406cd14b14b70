#pragma once

#include "base/random.h"
#include "base/shape.h"

namespace onnxfit {

/// How far a run has come.
struct RunPosition {
  int64_t step = 0;     ///< The steps taken.
  int64_t epoch = 0;    ///< The epochs finished.
  int64_t example = 0;  ///< The examples taken in the current one.
  int64_t skipped = 0;  ///< The steps that changed nothing. A checkpoint has this among its settings.

  bool operator==(const RunPosition&) const = default;
};

/// The order of the examples in one epoch. It takes at most a few megabytes, however many there are.
class ExampleOrder {
 public:
  /// As in the file.
  explicit ExampleOrder(int64_t examples) : examples_(examples) {}
  /// Shuffled, in a way that depends on the seed and the epoch alone.
  ExampleOrder(int64_t examples, uint64_t seed, int64_t epoch);

  /// The examples from this place on: `count` of them, or as many as are left.
  Ints slice(int64_t first, int64_t count) const;

 private:
  int64_t exampleAt(int64_t place) const;

  int64_t examples_;
  std::optional<RandomStream> random_;
  Ints table_;  // Empty if it would be large.
};

}  // namespace onnxfit
