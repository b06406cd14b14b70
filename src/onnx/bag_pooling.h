#pragma once

#include "onnx/bag_loop.h"
#include "onnx/importer.h"

namespace onnxfit::onnx {

/// The results of a loop over `count` bags, from one scatter whose shapes do not depend on the offsets.
/// An empty bag gives zeros, as in PyTorch.
Items lowerBagLoop(const BagLoop& loop, int64_t count, const std::function<Value(const std::string&)>& tensorNamed);

}  // namespace onnxfit::onnx
