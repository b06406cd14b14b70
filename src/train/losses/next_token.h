#pragma once

#include "train/objective.h"

namespace onnxfit {

/// Rejects a model whose positions may see the tokens that they are to predict.
void requireCausal(const ObjectiveContext& context, const Objective& objective);

/// What each position should predict. `isReal` may be null.
Value nextLabels(Value labels, Value isReal);

}  // namespace onnxfit
