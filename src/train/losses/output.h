#pragma once

#include "train/objective.h"

namespace onnxfit {

/// The mean of a tensor that the user's own graph computes.
class OutputLoss : public Objective {
 public:
  using Objective::Objective;

  Coupling coupling() const override { return Coupling::Unknown; }
  LossTerms loss(const Values& values, const Batch& batch, const onnx::ImportSettings& /*settings*/) const override {
    return meanOf(values[0], batch);
  }

 protected:
  static LossTerms meanOf(Value output, const Batch& batch);
};

}  // namespace onnxfit
