// A table's categories, missing values and scaling become nodes of the model, which then takes the table's own values.
// docs/tables.md has the JSON in which prepared data asks for them.
#pragma once

#include "onnx/model.h"

namespace onnxfit {

/// Whether a preparation asks for nodes that the model does not have yet.
bool lacksEncoding(const onnx::Model& model, const std::string& preparation);
/// Adds them. They are of ai.onnx.ml, whose numbers are attributes, and so never taken for weights.
void addEncoding(onnx::Model& model, const std::string& preparation);

}  // namespace onnxfit
