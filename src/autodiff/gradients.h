#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// Appends the backward pass to the graph of `loss`, a floating-point scalar. Returns its gradient with respect to
/// each of `wrt`, or a null value where it has none. No work is added for values that `wrt` does not reach.
Values gradients(Value loss, const Values& wrt);

/// The same, given the gradients of some values, of which any may be null.
Values gradients(const Values& outputs, const Values& dOutputs, const Values& wrt);

}  // namespace onnxfit
