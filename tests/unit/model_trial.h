// One model, trained by some plan, against the oracle's plain run of it.
#pragma once

#include <set>

#include "model_grower.h"
#include "onnxfit/options.h"

namespace onnxfit::test {

struct Trial {
  GrownModel model;
  TrainOptions options;
  DType floats = DType::F32;
  std::optional<int64_t> fixedBatch;
};

struct TrialResult {
  std::string fault;  ///< Empty if they agree.
  /// They agree only as far as the oracle does with itself when its data is rounded differently.
  bool isIllConditioned = false;
  std::set<std::string> reached;  ///< The kinds of kernels, and the parts of the plan that took effect.
};

/// Takes two steps, and compares the losses, the optimizer's state and what changed in the weights. A split that gains
/// nothing for the model is left out.
TrialResult runTrial(const Trial& trial);

}  // namespace onnxfit::test
