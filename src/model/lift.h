#pragma once

#include "onnx/model.h"

namespace onnxfit {

/// Moves the weights that the bodies of If, Loop and Scan hold to the main graph, where they can train.
void liftWeights(onnx::Model& model);

}  // namespace onnxfit
