#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// The result types of a primitive, or a UserError that says what is wrong with its operands.
Types inferTypes(Op op, const Values& operands, const Attributes& attributes, const Types& declared);

/// Whether the primitive's result types are given to it instead of inferred.
bool isDeclared(Op op);

}  // namespace onnxfit
