#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

/// Whether the file has collectives of its own, in any subgraph or function, and so is already one replica's program.
bool usesCollectives(const Model& model);

}  // namespace onnxfit::onnx
