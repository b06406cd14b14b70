// Finds out by experiment whether a model ignores padding. A mask among its inputs does not say so: a convolution, a
// batch norm or a plain mean sees the padding all the same.
#pragma once

#include "engine/engine.h"

namespace onnxfit {

/// Makes a loader cut the padding that its data seems to have, if the loss proves to keep its bits when that is
/// overwritten, and its value when it is cut to any of the lengths that a batch may get. `isOneBatch` says that the
/// examples are only ever taken together.
void trimPadding(Engine& engine, Loader& data, onnx::Mode mode, bool isOneBatch = false);

}  // namespace onnxfit
