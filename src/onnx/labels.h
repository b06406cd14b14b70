// A classifier may end by looking its decision up in a list of strings. There are no tensors of strings, so each such
// label is computed as its class number: its position in that list.
#pragma once

#include "onnx/importer.h"

namespace onnxfit::onnx {

/// 0, 1, 2, ... for a stored vector of strings. Nothing for any other tensor.
std::optional<Item> storedLabels(Graph& graph, const TensorRecord& record);

/// Whether a node is given labels, so that its result is labels too. Rejects one that would do more than move them,
/// since it would compute with the class numbers instead of the strings.
bool passesLabelsOn(const NodeRecord& node, const Items& inputs);

}  // namespace onnxfit::onnx
