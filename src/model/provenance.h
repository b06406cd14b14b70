// What the numbers in a data file stand for. It travels from there into the tuned model's metadata.
#pragma once

#include "data/arrays.h"
#include "onnx/metadata.h"
#include "onnxfit/options.h"

namespace onnxfit {

struct Provenance {
  std::string path;
  std::vector<std::string> labelNames;  ///< By class number. Empty if unknown.
  std::string preparation;              ///< The JSON in which `onnxfit prepare` says what it did. Empty if unknown.

  static Provenance of(const ArrayFile& file, const EvalOptions& options);
  /// Of a model whose metadata has had these `changes`.
  static Provenance of(const onnx::Model& model, onnx::Metadata changes);

  /// Rejects data whose classes are numbered otherwise than these.
  void requireSameLabels(const Provenance& data) const;
  /// Also rejects data whose columns are ordered or scaled otherwise.
  void requireSameMeaning(const Provenance& data) const;
};

/// Adds to the `changes` of a model's metadata that a new head has made its classes unknown.
void forgetProvenance(const onnx::Model& model, onnx::Metadata& changes);
/// The changes after training on this data. Rejects data whose classes are not the model's.
onnx::Metadata tunedMetadata(const onnx::Model& model, onnx::Metadata changes, const Provenance& data);

}  // namespace onnxfit
