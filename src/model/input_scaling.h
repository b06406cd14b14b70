#pragma once

#include "onnx/model.h"

namespace onnxfit {

/// What a graph does to an input's numbers before any layer reads them.
struct InputScaling {
  /// A number x becomes x * factor + offset, on average over the channels or features.
  double factor = 1;
  double offset = 0;
  bool fillsMissing = false;  ///< NaN stands for a missing value.
};

std::map<std::string, InputScaling> findInputScalings(const onnx::Model& model);

}  // namespace onnxfit
