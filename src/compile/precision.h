#pragma once

#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// `--precision`, or fp32 with a notice if any process's processor lacks it. Every process calls this.
std::string usablePrecision(const CommonOptions& options, const Observer& observer);

}  // namespace onnxfit
