#pragma once

#include <filesystem>

#include "onnx/metadata.h"
#include "onnx/model.h"

namespace onnxfit::onnx {

/// The data files of a model that is being read. It adds them to the model's own.
class ExternalData {
 public:
  explicit ExternalData(Model& model) : model_(model) {}

  /// `entries` are a TensorProto's `external_data`.
  Tensor tensor(const TensorType& type, const Metadata& entries);

 private:
  /// Rejects a location that leads out of the model's folder.
  std::filesystem::path resolve(const std::string& location) const;
  std::shared_ptr<const MappedFile> open(const std::string& location);

  Model& model_;
  std::map<std::filesystem::path, std::shared_ptr<const MappedFile>> files_;
  int64_t fileBytes_ = 0;
  int64_t tensorBytes_ = 0;
};

}  // namespace onnxfit::onnx
