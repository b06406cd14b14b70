#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Checks that operands come before their users, that every node obeys its shape rule, that a name means one thing,
/// and that each update fits its State. Throws an Error otherwise.
void verify(const Graph& graph);

}  // namespace onnxfit
