#pragma once

#include "model/qkv_parts.h"

namespace onnxfit {

/// A MatMul, Gemm, MatMulNBits or com.microsoft.Attention whose second operand is a stored matrix, perhaps transposed,
/// cast or dequantised.
struct LinearLayer {
  /// Whether this is its node. The branches of an If may use the same names.
  bool is(const onnx::NodeRecord& node) const {
    return !node.outputs.empty() && node.outputs[0] == output && node.inputs.size() > 1 && node.inputs[1] == operand;
  }

  std::string output;
  std::string operand;
  std::string weight;   ///< The stored tensor behind the operand.
  onnx::Names aliases;  ///< Other names that globs match.
  int64_t inputWidth = 0;
  int64_t outputWidth = 0;
  DType dtype = DType::F32;       ///< Of the operand, once dequantised.
  bool isStoredByOutput = false;  ///< The weight is [outputs, inputs], as PyTorch has it.
  bool isQuantised = false;
  bool isInsideAttention = false;
  QkvParts parts;
  bool isNeeded = false;  ///< For the given outputs.
  bool isLast = false;    ///< One of those is its result, but for a bias, reshaping and a final activation.
};

/// Those of the main graph and its subgraphs, in order.
std::vector<LinearLayer> findLinearLayers(const onnx::Model& model, const onnx::Names& outputs);

}  // namespace onnxfit
