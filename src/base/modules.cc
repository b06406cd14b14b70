#include "base/modules.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "base/system.h"

namespace onnxfit {

// The build folder is laid out like an installation, so one relative path serves both.
std::string modulePath(const char* file, const char* variable) {
  if (const char* chosen = std::getenv(variable); chosen != nullptr && *chosen != 0) return chosen;
  const std::filesystem::path module = std::filesystem::path("lib/onnxfit") / file;
  std::error_code ignored;
  // The Python package has it beside the extension, which this code is then part of.
  if (Dl_info self{}; dladdr(reinterpret_cast<void*>(&modulePath), &self) != 0 && self.dli_fname[0] == '/') {
    const std::filesystem::path beside = std::filesystem::path(self.dli_fname).parent_path() / module;
    if (std::filesystem::exists(beside, ignored)) return beside;
  }
  const std::filesystem::path program = programPath();
  return program.parent_path().parent_path() / module;
}

}  // namespace onnxfit
