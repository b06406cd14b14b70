#pragma once

#include "engine/run.h"

namespace onnxfit {

/// Evaluates the held-out data when that is due, and at the end. It keeps the run's best metric for `--early-stopping`,
/// and for `--keep-best` the weights that had it.
class HeldOutEvaluation : public Callback {
 public:
  explicit HeldOutEvaluation(Run& run) : run_(run) {}

  void afterStep(StepReport& report) override;
  void atEnd() override;

 private:
  bool isBest(const BestMetric::Entry& entry) const;
  void copyWeights(bool toBest) const;

  Run& run_;
};

}  // namespace onnxfit
