#pragma once

#include "base/shape.h"

namespace onnxfit {

/// The 1F1B schedule: after as many forward passes as there are later stages, a stage alternates one forward with one
/// backward pass, so that it never holds the activations of more micro-batches than there are stages.
class Timetable {
 public:
  Timetable(int64_t stages, int64_t microBatches);

  /// The place of a pass among those of all stages, in the order in which they would end.
  int64_t slotOf(int64_t stage, int64_t microBatch, bool isBackward) const {
    return slots_[indexOf(stage, microBatch, isBackward)];
  }
  int64_t end() const { return std::ssize(slots_); }

 private:
  int64_t indexOf(int64_t stage, int64_t microBatch, bool isBackward) const {
    return (stage * microBatches_ + microBatch) * 2 + (isBackward ? 1 : 0);
  }

  int64_t microBatches_;
  Ints slots_;
};

}  // namespace onnxfit
