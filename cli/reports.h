// Results as text for people, and as JSON for scripts.
#pragma once

#include "onnxfit/onnxfit.h"

namespace onnxfit::cli {

/// "loss 0.3120, accuracy 0.9140"
std::string summary(const Evaluation& evaluation);

std::string report(const Evaluation& evaluation, bool json);
std::string report(const Plan& plan, bool json);
std::string report(const Inspection& inspection, bool json);

}  // namespace onnxfit::cli
