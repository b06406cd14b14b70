#pragma once

#include <deque>

#include "engine/run.h"

namespace onnxfit {

/// Tells whether a run's loss is vastly above that of the weights that it began with. A run may recover from that, so
/// it only fails if it ends so, or stays so for long.
class DivergenceCheck : public Callback {
 public:
  explicit DivergenceCheck(Run& run) : run_(run) {}

  void beforeStep(StepRequest& request) override { current_ = request.examples; }
  /// Sets the run's `isDiverged`.
  void afterStep(StepReport& report) override;
  /// Rejects a run that has diverged for good, unless `--keep-best` has earlier weights to write.
  void judge() const;

 private:
  struct Step {
    double loss;
    Selection examples;
  };

  bool exceedsLimit() const;
  /// Raises the limit to suit the step's examples. The engine must hold the first weights.
  void measureStart(Step& step);

  Run& run_;
  std::optional<Selection> current_;
  std::deque<Step> recent_;
  double start_ = 0;       // The largest size of a loss that the first weights are known to have.
  double labelScale_ = 0;  // The largest squared error that predicting zeros is known to have.
  int64_t since_ = 0;      // The step at which the run diverged.
};

}  // namespace onnxfit
