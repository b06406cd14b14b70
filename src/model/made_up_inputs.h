// Inputs for looking at a model without any data.
#pragma once

#include "model/inputs.h"
#include "model/weights.h"

namespace onnxfit {

/// Calls `attempt` with arrays of one plausible shape after another, until it returns true. They hold ones, which are
/// as good an index as they are a mask or a scale.
void tryMadeUpInputs(const ModelInputs& inputs, const StoredTensors& tensors,
                     const std::function<bool(const ArrayFile&)>& attempt);

/// "x[2,3], y[2]"
std::string describeShapes(const NamedTensors& arrays);

}  // namespace onnxfit
