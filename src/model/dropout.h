#pragma once

#include <functional>

#include "onnx/model.h"

namespace onnxfit {

/// A copy of the model for training on `output`, with Dropout nodes where an export for inference has lost them: on
/// attention weights (in a fused node, as an attribute), on residual branches that end in a linear layer, and before
/// the last layer. The places are found from the graph's structure, and one that has a Dropout node already is left
/// alone. The new nodes are on in Mode::Training only. The copy shares the model's tensors, and cannot be written.
onnx::Model withDropout(const onnx::Model& model, const std::string& output, double ratio,
                        const std::function<void(const std::string&)>& notice);

}  // namespace onnxfit
