// An operator on quantised tensors is read as its QDQ form: DequantizeLinear, the float operator, QuantizeLinear. So
// weights, heads, dropout and LoRA need to know only those two. The writer puts the file's own nodes back.
#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

struct Expansion {
  NodeRecord original;
  /// As they were made. The last gives the original's outputs. The first may be the file's own nodes that led up to the
  /// original, which stay in the graph unread.
  std::vector<NodeRecord> parts;
};

/// An attribute of a DequantizeLinear whose scale lies along several axes.
inline constexpr const char* kScaleAxes = "__onnxfit_scale_axes";
/// An attribute of an LSTM that rounds its input and its hidden state to 8 bits before it multiplies them.
inline constexpr const char* kRoundsOperands = "__onnxfit_rounds_operands";

void expandQuantisedOperators(Model& model);
/// With their domains.
Names expandedOperators();

/// Restores each original whose parts are still wired as they were made. The other parts are valid ONNX, and stay.
Model withOriginalsRestored(Model model);

}  // namespace onnxfit::onnx
