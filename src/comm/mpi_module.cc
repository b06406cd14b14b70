#include "comm/mpi_module.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/error.h"
#include "base/modules.h"

namespace onnxfit {

Job joinMpiJob(bool prefersMpich) {
  const std::string ofMpich = modulePath("libonnxfit_mpich.so", "ONNXFIT_MPI_MODULE");
  std::error_code ignored;
  const std::string path = prefersMpich && std::filesystem::exists(ofMpich, ignored)
                               ? ofMpich
                               : modulePath("libonnxfit_mpi.so", "ONNXFIT_MPI_MODULE");
  // Open MPI's own plug-ins expect its symbols to be global. The module is never unloaded.
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* entry = module != nullptr ? dlsym(module, "onnxfitJoinMpiJob3") : nullptr;
  if (entry == nullptr) {
    reject(
        "a launcher started several processes, but the MPI module did not load ({}). Build onnxfit with MPI "
        "installed, or set ONNXFIT_MPI_MODULE to the module's path. On one machine, --replicas needs no launcher",
        dlerror());
  }
  Job job;
  reinterpret_cast<decltype(&onnxfitJoinMpiJob3)>(entry)(job);
  return job;
}

}  // namespace onnxfit
