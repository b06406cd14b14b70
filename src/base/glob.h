#pragma once

#include <string>

namespace onnxfit {

/// Shell-style matching of a whole name: `*`, `?` and `[...]`. A name always matches itself.
bool matchesGlob(const std::string& pattern, const std::string& name);

}  // namespace onnxfit
