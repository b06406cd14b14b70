#pragma once

#include <string>

namespace onnxfit {

/// Where a module that is loaded on demand lies: in lib/onnxfit, unless that environment variable has its path.
std::string modulePath(const char* file, const char* variable);

}  // namespace onnxfit
