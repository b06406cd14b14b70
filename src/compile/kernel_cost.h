// What profiles and traces say about one kernel.
#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// The multiplications and additions of matrix products and convolutions, without any that a kernel recomputes.
double operationsOf(const Node& node);

/// What a kernel must read and write if it touches each element once.
double bytesMovedBy(const Node& node);

/// "matmul+add+gelu"
std::string kernelName(const Node& node);
/// "[2048,384] -> [2048,1536]"
std::string kernelShapes(const Node& node);

}  // namespace onnxfit
