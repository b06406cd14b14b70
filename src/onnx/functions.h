#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

/// The function's body with every attribute reference replaced: by the call's attribute, or else by the function's
/// default, or else by nothing.
GraphRecord bodyOfCall(const FunctionRecord& function, const NodeRecord& call);

/// The name of a node's first output. Unlike the node's own name, it is unique in its graph.
std::string uniqueName(const NodeRecord& node);

}  // namespace onnxfit::onnx
