#pragma once

#include "engine/engine.h"

namespace onnxfit {

/// Evaluates the weights as a file will hold them: rounded to its 16-bit floats, and with `mergesLora` after the merge.
/// None if the file holds them as they are.
std::optional<Evaluation> evaluateAsWritten(Engine& engine, Loader& data, bool mergesLora);

}  // namespace onnxfit
