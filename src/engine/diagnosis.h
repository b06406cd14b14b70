// Finding the node that made a step's infinity or NaN.
#pragma once

#include "engine/rank.h"

namespace onnxfit {

/// A step that met an infinity or NaN.
struct StepFault {
  int64_t step;
  Totals totals;
  std::string weight;  ///< The last whose update was held back.
  const Selection& examples;
  RandomStream random;
  std::function<Batch(Chunk run)> batchOf;  ///< As the step had it.
};

/// Runs the step again, without its updates but with a probe on every value, and rejects it by the node at fault. Every
/// rank calls this.
[[noreturn]] void rejectFault(Rank& rank, const StepFault& fault);

}  // namespace onnxfit
