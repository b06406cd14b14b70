#pragma once

#include "data/arrays.h"
#include "session/recipe.h"

namespace onnxfit {

/// A loss that an ONNX file of its own computes, as its first output. Each of its inputs is the model's output of that
/// name, or else the data's array.
class LossGraph {
 public:
  /// `labels`, unless it is empty, names the array for the input "labels".
  LossGraph(const std::string& path, const onnx::Model& model, std::string labels);

  /// The outputs of the model that it reads: at least one.
  const onnx::Names& modelOutputs() const { return modelOutputs_; }
  /// The arrays that it reads, under names that cannot clash with the model's inputs.
  NamedTensors arraysFrom(const ArrayFile& file) const;
  /// The file's name for one of those arrays. Any other name stays as it is.
  std::string nameInFile(const std::string& array) const;

  /// `outputs` are the values of `modelOutputs`.
  Value lower(const Values& outputs, const Batch& batch, onnx::ImportSettings settings) const;

 private:
  onnx::Model graph_;
  std::string labels_;
  onnx::Names modelOutputs_;
  std::vector<onnx::ValueRecord> fromModel_;
  std::vector<onnx::ValueRecord> fromData_;
};

}  // namespace onnxfit
