#pragma once

#include "onnx/metadata.h"
#include "onnx/model.h"

namespace onnxfit::onnx {

/// Rejects a path that `writeModel` could not write, or at which it would overwrite one of the model's own files, and a
/// model that it could not write anywhere.
void checkOutputPath(const Model& model, const std::string& path);

/// Writes the model, whole or not at all. Tensors that were external go to `<path>.data`, or `<path>_data` if the
/// source's had that form. So do all large ones if the file would pass the 2 GB that Protocol Buffers allow.
/// The entries of `metadata` replace the model's own, and an empty value removes one.
void writeModel(const Model& model, const std::string& path, const Metadata& metadata = {});

/// The same as bytes, for a model that needs no external data.
std::vector<std::byte> serialiseModel(const Model& model, const Metadata& metadata);

/// Keeps a large edited tensor in a nameless file beside `path` instead of in memory, for as long as the model lasts.
void moveToDisk(Model& model, TensorRecord& record, const std::string& path);

}  // namespace onnxfit::onnx
