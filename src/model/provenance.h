// What the numbers in a data file stand for. It travels from there into the tuned model's metadata.
#pragma once

#include "data/arrays.h"
#include "onnx/metadata.h"
#include "onnxfit/onnxfit.h"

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
  /// False if the data's columns or pixels are known to be ordered or scaled otherwise.
  bool hasSameInputs(const Provenance& data) const;
  /// Rejects data that differs in either way.
  void requireSameMeaning(const Provenance& data) const;
  /// The same for data that is only run. No result depends on its labels, so other classes only get a warning.
  void checkForPrediction(const Provenance& data, const Observer& observer) const;
};

/// Adds to the `changes` of a model's metadata that a new head has made its classes unknown.
void forgetProvenance(const onnx::Model& model, onnx::Metadata& changes);
/// The changes after training on this data. Rejects data that means something else than the model's earlier data.
onnx::Metadata tunedMetadata(const onnx::Model& model, onnx::Metadata changes, const Provenance& data);

}  // namespace onnxfit
