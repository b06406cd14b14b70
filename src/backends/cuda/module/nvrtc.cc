#include <dlfcn.h>
#include <nvrtc.h>

#include <filesystem>

#include "backends/cuda/module/libraries.h"
#include "base/error.h"

namespace onnxfit::cuda {
namespace {

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) fail("NVRTC failed: {}", nvrtcGetErrorString(result));
}

std::vector<std::string> optionsFor(int architecture) {
  // A value that two kernels compute must have the same bits in both, so neither may contract a product and a sum.
  return {fmt::format("--gpu-architecture=sm_{}", architecture), "--std=c++17", "--fmad=false",
          "--device-as-default-execution-space", "--disable-warnings"};
}

/// NVRTC asks for this library by its bare name, and our search path does not reach that call. If it is not beside
/// NVRTC, it may still be found, and else the compilation says so.
void loadBuiltins() {
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor));
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&nvrtcVersion), &library) == 0) return;
  const std::string name = fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
  dlopen(std::filesystem::path(library.dli_fname).replace_filename(name).c_str(), RTLD_LAZY | RTLD_LOCAL);
}

}  // namespace

std::string nvrtcIdentity(int architecture) {
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor));
  std::string identity = fmt::format("NVRTC {}.{}", major, minor);
  for (const std::string& option : optionsFor(architecture)) identity += " " + option;
  return identity;
}

std::string compileWithNvrtc(const std::string& source, int architecture) {
  loadBuiltins();
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, source.c_str(), "kernels.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program, nvrtcDestroyProgram);

  const std::vector<std::string> options = optionsFor(architecture);
  std::vector<const char*> words;
  for (const std::string& option : options) words.push_back(option.c_str());
  const nvrtcResult result = nvrtcCompileProgram(program, static_cast<int>(words.size()), words.data());
  if (result == NVRTC_ERROR_INVALID_OPTION) {
    reject("this CUDA toolkit is too old for the GPU ({}). Build onnxfit with a newer one.",
           nvrtcIdentity(architecture));
  }
  size_t bytes = 0;
  if (result != NVRTC_SUCCESS) {
    check(nvrtcGetProgramLogSize(program, &bytes));
    std::string log(bytes, '\0');
    check(nvrtcGetProgramLog(program, log.data()));
    if (result == NVRTC_ERROR_BUILTIN_OPERATION_FAILURE) reject("--device cuda lacks a library: {}", log.c_str());
    fail("NVRTC failed: {}\n{}", nvrtcGetErrorString(result), log.c_str());
  }
  check(nvrtcGetCUBINSize(program, &bytes));
  std::string binary(bytes, '\0');
  check(nvrtcGetCUBIN(program, binary.data()));
  return binary;
}

}  // namespace onnxfit::cuda
