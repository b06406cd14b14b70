#pragma once

#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// The options, but with fp32 and a notice if they ask for bf16 and some rank's processor has no instructions for it.
/// All ranks ask together, and get the same answer.
CommonOptions withUsablePrecision(CommonOptions options, const Observer& observer);

}  // namespace onnxfit
