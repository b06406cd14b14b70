#pragma once

#include "model/import.h"
#include "model/signature.h"

namespace onnxfit {

/// The frozen model of `--teacher`. It is imported into the student's graph, so its weights are States like any others.
class Teacher {
 public:
  /// Its output of the name `wish`, or else its first, is the target.
  Teacher(const std::string& path, const std::string& wish, const InputRecords& studentInputs, const ArrayFile& sample,
          const PluginOperators& plugins);

  const onnx::Model& model() const { return model_; }
  /// Under names that no model has.
  const StoredTensors& weights() const { return weights_; }
  const ModelInputs& inputs() const { return signature_.inputs; }
  const TensorFacts& facts() const { return signature_.tensors.at(output_); }

  /// Its output for a batch.
  Value importInto(Imported& student, const Batch& batch) const;

 private:
  onnx::Model model_;
  std::string output_;
  Signature signature_;
  StoredTensors weights_;
};

}  // namespace onnxfit
