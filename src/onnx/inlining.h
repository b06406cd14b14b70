#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

/// A copy of the model in which every call of a model-local function is replaced by that function's nodes, for code
/// that looks at a graph's structure. The model's own tensors keep their names and share their memory. The copy can
/// be imported, but not written.
Model withCallsInlined(const Model& model);

}  // namespace onnxfit::onnx
