#include "comm/mpi_module.h"

#include <dlfcn.h>

#include "base/error.h"
#include "base/modules.h"

namespace onnxfit {

Job joinMpiJob() {
  // Open MPI's own plug-ins expect its symbols to be global. The module is never unloaded.
  void* module = dlopen(modulePath("libonnxfit_mpi.so", "ONNXFIT_MPI_MODULE").c_str(), RTLD_NOW | RTLD_GLOBAL);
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
