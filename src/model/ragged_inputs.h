#pragma once

#include "data/ragged.h"
#include "onnx/model.h"

namespace onnxfit {

/// The inputs that the model's embedding bags take as flat values and offsets, on the way to `outputs`.
RaggedGroups raggedInputs(const onnx::Model& model, const onnx::Names& outputs);

}  // namespace onnxfit
