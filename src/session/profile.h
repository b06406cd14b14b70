#pragma once

#include "runtime/executable.h"

namespace onnxfit {

/// A table of where the timed runs of these executables went, by kind of kernel and shape, per step.
std::string profileTable(const std::vector<const Executable*>& executables, int64_t steps, const Backend& backend);

}  // namespace onnxfit
