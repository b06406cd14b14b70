// There are no tensors of strings. A category that a model takes is computed as its code, which can be moved, compared
// and looked up. A label that a classifier returns is computed as its class number: its place in the model's list.
#pragma once

#include "onnx/importer.h"

namespace onnxfit::onnx {

/// Empty unless the tensor is one of strings.
Names stringsIn(const TensorRecord& record);
/// Nothing unless the tensor is one of strings.
std::optional<Item> storedStrings(Graph& graph, const TensorRecord& record);

/// What a node's results hold, given its inputs. Stored strings that meet codes become codes too. Rejects a node that
/// would compute with the numbers instead of the strings.
Item::Strings passStringsOn(const NodeRecord& node, Items& inputs);

}  // namespace onnxfit::onnx
