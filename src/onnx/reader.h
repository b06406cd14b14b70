#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

/// Maps the file and its external data. Tensors stay in place: none is copied unless it is stored as varints.
/// Every graph is then sorted, has no cycle and defines each name once, and all calls can be inlined within the limits.
Model readModel(const std::string& path);
/// The same for a file's bytes, which it copies.
Model readModel(Bytes bytes);

/// An entry of the node's `metadata_props`, or nothing.
std::string metadataOf(const NodeRecord& node, const std::string& key);

}  // namespace onnxfit::onnx
