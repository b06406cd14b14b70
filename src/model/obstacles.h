#pragma once

#include "model/weights.h"

namespace onnxfit {

/// What would stop a model from training, other than missing operators, as messages for the user. It finds them by
/// importing and differentiating the model on made-up inputs, so it refuses what `train` refuses.
std::vector<std::string> findObstacles(const onnx::Model& model, const StoredTensors& tensors);

}  // namespace onnxfit
