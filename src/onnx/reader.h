#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

/// Maps the file and its external data. Tensors stay in place: none is copied unless it is stored as varints.
Model readModel(const std::string& path);

}  // namespace onnxfit::onnx
