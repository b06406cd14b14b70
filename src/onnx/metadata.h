#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

/// A model's `metadata_props`.
using Metadata = std::map<std::string, std::string>;

Metadata metadataOf(const Model& model);

/// The key and the value of one entry of `metadata_props`.
std::pair<std::string, std::string> parseMetadataEntry(Bytes message);

}  // namespace onnxfit::onnx
