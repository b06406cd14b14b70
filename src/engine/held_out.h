#pragma once

#include "engine/run.h"

namespace onnxfit {

/// Evaluates the held-out data when that is due, and at the end. It keeps the run's best metric for `--early-stopping`,
/// and for `--keep-best` the weights that had it. The last figures are those of the weights as the file will hold them.
class HeldOutEvaluation : public Callback {
 public:
  explicit HeldOutEvaluation(Run& run) : run_(run) {}

  void atStart() override;
  void afterStep(StepReport& report) override;
  void atEnd() override;

 private:
  bool isBest(const BestMetric::Entry& entry) const;
  void copyWeights(bool toBest) const;
  bool wantsBestWeights() const;
  /// The figures of the file that the engine's weights will make, given those of the weights themselves.
  Evaluation asWritten(const Evaluation& exact) const;

  Run& run_;
  std::optional<Evaluation> last_;  // Of the run's last step, as written.
};

}  // namespace onnxfit
