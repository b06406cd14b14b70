// Running a subgraph whether or not its condition holds, so that data which decides the condition needs no compile.
#pragma once

#include "onnx/lowering.h"

namespace onnxfit::onnx {

/// The same `results` where the scalar `condition` holds. Where it does not, they are meaningless but harmless: no
/// index check fails on the way to them, and no gradient, not even a NaN, passes back to the `sources` they came from.
Items guarded(const OnnxNode& node, Value condition, const Items& sources, Items results);

/// `ifTrue` or `ifFalse`, chosen at run time. Nothing if their types differ.
std::optional<Items> selectItems(Value condition, const Items& ifTrue, const Items& ifFalse);

}  // namespace onnxfit::onnx
