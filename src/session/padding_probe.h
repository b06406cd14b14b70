// Finds out by experiment whether a model ignores padding. A mask among its inputs does not say so: a convolution, a
// batch norm or a plain mean sees the padding all the same.
#pragma once

#include "session/padding.h"
#include "session/session.h"

namespace onnxfit {

/// Whether the recipe's outputs keep their bits when the padding is overwritten, and their values when it is cut to any
/// of the lengths that a batch may get. All replicas ask together, and get the same answer.
bool ignoresPadding(Session& session, Recipe recipe, const Dataset& data, const Padding& padding, int64_t examples);

/// Adds noise to the weights that train. Otherwise a branch that starts at zero could hide that it sees the padding.
void disturbWeights(Session& session);

}  // namespace onnxfit
