#include "backends/cuda/modules.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/modules.h"
#include "comm/launch.h"

namespace onnxfit::cuda {
namespace {

struct Module {
  const char* file;
  const char* variable;
  const char* entry;
  const char* libraries;
};

constexpr Module kDeviceModule = {"libonnxfit_cuda.so", "ONNXFIT_CUDA_MODULE", "onnxfitOpenDevice2",
                                  "the CUDA toolkit and cuDNN 9"};
constexpr Module kNetworkModule = {"libonnxfit_nccl.so", "ONNXFIT_NCCL_MODULE", "onnxfitOpenNetwork2", "NCCL"};

/// A module is never unloaded.
void* entryOf(const Module& module) {
  const std::string path = modulePath(module.file, module.variable);
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
    reject("--device cuda needs the module {}, which is not there. Build onnxfit with {} installed, or set {}.", path,
           module.libraries, module.variable);
  }
  void* loaded = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (loaded == nullptr) {
    reject(
        "--device cuda lacks a library ({}). Install {}, as `pip install 'onnxfit[cuda]'` does, or add the library's "
        "folder to LD_LIBRARY_PATH.",
        dlerror(), module.libraries);
  }
  void* entry = dlsym(loaded, module.entry);
  if (entry == nullptr) reject("{} is not the module of this version of onnxfit. Build it again.", path);
  return entry;
}

int localRank() {
  const std::optional<onnxfit::Launch> launch = findLaunch();
  if (!launch) return 0;
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}) {
    if (const char* text = std::getenv(name)) return std::atoi(text);
  }
  return static_cast<int>(launch->rank);
}

}  // namespace

std::unique_ptr<Device> openDevice() {
  if (dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) == nullptr) {
    reject("--device cuda found no NVIDIA driver ({}). Install one, or use --device cpu.", dlerror());
  }
  return std::unique_ptr<Device>(reinterpret_cast<decltype(&onnxfitOpenDevice2)>(entryOf(kDeviceModule))(localRank()));
}

std::unique_ptr<Network> openNetwork(Device& device) {
  return std::unique_ptr<Network>(reinterpret_cast<decltype(&onnxfitOpenNetwork2)>(entryOf(kNetworkModule))(device));
}

}  // namespace onnxfit::cuda
