// Zeros that are part of a weight's structure, and that training must not fill.
#pragma once

#include "model/tensor_uses.h"

namespace onnxfit {

/// Whether pruning made the zeros of a weight with these final uses, as opposed to initialising, rounding or underflow.
bool isPruned(const Tensor& value, const std::vector<TensorUses::Use>& uses);

/// ONNX's recurrent layers add two biases. A converter whose source has one fills the second with zeros. Returns a mask
/// that is true there, or an empty tensor.
Tensor findBiasPadding(const Tensor& value, const std::vector<TensorUses::Use>& uses);

}  // namespace onnxfit
