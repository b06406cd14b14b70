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
  // This code may be part of the Python extension or of the C library, which have the modules beside them.
  if (Dl_info self{}; dladdr(reinterpret_cast<void*>(&modulePath), &self) != 0 && self.dli_fname[0] == '/') {
    const std::filesystem::path folder = std::filesystem::path(self.dli_fname).parent_path();
    for (const std::filesystem::path& beside : {folder / module, folder / "onnxfit" / file}) {
      if (std::filesystem::exists(beside, ignored)) return beside;
    }
  }
  const std::filesystem::path program = programPath();
  return program.parent_path().parent_path() / module;
}

}  // namespace onnxfit
