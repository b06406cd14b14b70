#include "base/glob.h"

#include <fnmatch.h>

namespace onnxfit {

bool matchesGlob(const std::string& pattern, const std::string& name) {
  return pattern == name || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

}  // namespace onnxfit
