#pragma once

#include "backends/cpu/limits.h"
#include "runtime/executable.h"

namespace onnxfit {

/// Tables of where the timed runs of these executables went, per step: by ONNX node, and by kind of kernel and shape.
std::string profileTables(const std::vector<Executable*>& executables, int64_t steps, const Backend& backend,
                          const cpu::Limits& limits);

}  // namespace onnxfit
