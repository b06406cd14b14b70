#include "comm/mpi_module.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "base/error.h"

namespace onnxfit {
namespace {

/// The build folder is laid out like an installation, so one relative path serves both.
std::filesystem::path modulePath() {
  if (const char* chosen = std::getenv("ONNXFIT_MPI_MODULE"); chosen != nullptr && *chosen != 0) return chosen;
  constexpr const char* kModule = "lib/onnxfit/libonnxfit_mpi.so";
  std::error_code ignored;
  // The Python package has it beside the extension, which this code is then part of.
  if (Dl_info self{}; dladdr(reinterpret_cast<void*>(&modulePath), &self) != 0 && self.dli_fname[0] == '/') {
    std::filesystem::path beside = std::filesystem::path(self.dli_fname).parent_path() / kModule;
    if (std::filesystem::exists(beside, ignored)) return beside;
  }
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe", ignored);
  return program.parent_path().parent_path() / kModule;
}

}  // namespace

Job joinMpiJob() {
  // Open MPI's own plug-ins expect its symbols to be global. The module is never unloaded.
  void* module = dlopen(modulePath().c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* entry = module != nullptr ? dlsym(module, "onnxfitJoinMpiJob2") : nullptr;
  if (entry == nullptr) {
    reject(
        "a launcher started several processes, but the MPI module did not load ({}). Build onnxfit with MPI "
        "installed, or set ONNXFIT_MPI_MODULE to the module's path. On one machine, --replicas needs no launcher",
        dlerror());
  }
  Job job;
  reinterpret_cast<decltype(&onnxfitJoinMpiJob2)>(entry)(job);
  return job;
}

}  // namespace onnxfit
