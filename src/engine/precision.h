#pragma once

#include <string>

#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// `--precision` as all ranks can have it: never auto, and fp32 if any processor lacks what was asked for.
std::string usablePrecision(const CommonOptions& options, const Observer& observer);

}  // namespace onnxfit
