#pragma once

#include "onnx/model.h"

namespace onnxfit {

/// Exporters store parameters that happen to be equal only once. This gives each its own initializer again:
/// Identity aliases that have kept a name from the source, and every use of a tensor that holds one value throughout.
/// Anything else with several uses is real sharing, and stays. Weights that a subgraph holds are lifted out first.
void separateMergedParameters(onnx::Model& model);

}  // namespace onnxfit
