#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

/// The function's body with every attribute reference replaced: by the call's attribute, or else by the function's
/// default, or else by nothing.
GraphRecord bodyOfCall(const FunctionRecord& function, const NodeRecord& call);

/// The first output that a node names. Unlike its own name, no other node of its graph has it.
std::string uniqueName(const NodeRecord& node);

}  // namespace onnxfit::onnx
