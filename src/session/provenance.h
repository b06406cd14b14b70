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
  static Provenance of(const onnx::Model& model);

  /// Rejects data whose classes are numbered otherwise than these.
  void requireSameLabels(const Provenance& data) const;
  /// The same, and also data whose columns are ordered or scaled otherwise.
  void requireSameMeaning(const Provenance& data) const;
};

/// The changes to a model's metadata from training it on this data. Rejects data whose classes are not the model's,
/// unless they get a new head.
onnx::Metadata tunedMetadata(const onnx::Model& model, const Provenance& data, bool hasNewHead);

}  // namespace onnxfit
