#pragma once

#include "engine/run.h"

namespace onnxfit {

/// Computes the plan's frozen part once for all of a run's examples, which then carry its results as one more array.
class FrozenCache : public Callback {
 public:
  explicit FrozenCache(Run& run) : run_(run), frozenWrites_(run.engine.frozenWrites()) {}

  /// Does so for the data that the run passes over more than once. Returns false as soon as `goesOn` does.
  bool fill(const std::function<bool()>& goesOn);
  /// Drops the results if a callback has changed a frozen weight.
  void beforeStep(StepRequest& request) override;
  void afterStep(StepReport& /*report*/) override {}

 private:
  bool fill(Loader& data, const std::function<bool()>& goesOn);

  Run& run_;
  int64_t frozenWrites_;
};

/// Why the frozen part's results are not kept for so many examples. Empty if they are. Every process calls this.
std::string findCacheObstacle(const StepPlan& plan, const Loader& data);

}  // namespace onnxfit
