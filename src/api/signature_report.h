#pragma once

#include "model/signature.h"
#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// Fills in an inspection's inputs, outputs and scores, with what they mean.
void describeSignature(const onnx::Model& model, Inspection& inspection);

}  // namespace onnxfit
