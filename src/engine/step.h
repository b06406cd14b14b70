#pragma once

#include "engine/engine.h"

namespace onnxfit {

struct StepRequest {
  Selection examples;
  RunPosition before;
  double rate;
  uint64_t seed;
  std::optional<Selection> upcoming;  ///< The next step's examples, to be fetched meanwhile.
  /// If given, the process's first rank times its kernels, and calls this after each run of a graph.
  std::function<void(const Executable&)> onTimedRun;
};

/// The random numbers of a step, counting from 1.
inline RandomStream randomOfStep(uint64_t seed, int64_t step) {
  return RandomStream(seed).fork(kRandomSteps).fork(step);
}

/// Takes one optimizer step. Rejects one that meets an infinity or NaN, unless it is to be skipped. A step that fails
/// leaves nothing behind for the next.
StepReport takeStep(Engine& engine, const StepRequest& request);

}  // namespace onnxfit
