// LinearClassifier and LinearRegressor of ai.onnx.ml, which keep their weights in attributes.
#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

/// What such a node computes: scores = x coefficients' + intercepts, and a transform of those.
struct LinearModel {
  enum class Transform { None, Logistic, Softmax };

  /// Rejects a node that is malformed, or that has an attribute which is not understood.
  explicit LinearModel(const NodeRecord& node);

  Tensor coefficients;  ///< [scores, features]
  Tensor intercepts;
  Transform transform = Transform::None;
  /// A classifier with one score z, for which its two classes get -z and z. Exporters store both rows, but trained
  /// apart, those would give probabilities that do not add up to 1.
  bool isBinary = false;
  Ints integerLabels;  ///< A classifier has either these or the next.
  Names stringLabels;
};

/// Replaces the linear models of the main graph with standard nodes, whose weights are initializers and so can train.
void expandLinearModels(Model& model);

}  // namespace onnxfit::onnx
