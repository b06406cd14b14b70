// Compiles a source for the host. What a GPU would punish, such as a misaligned pack, is a trap.
#include <nvrtc.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "mock.h"

struct _nvrtcProgram {
  std::string source;
  std::string binary;
  std::string log;
};

namespace {

std::string contentsOf(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

std::string entriesOf(const std::string& source) {
  std::string text;
  for (size_t at = 0; (at = source.find("kernel_", at)) != std::string::npos; ++at) {
    const std::string name = source.substr(at, source.find('(', at) - at);
    text += "extern \"C\" long enter_" + name + "(const void* words) { return enter(" + name + ", words); }\n";
  }
  return text;
}

}  // namespace

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "the host's compiler failed"; }
// No real version, so that the two never share a cache.
nvrtcResult nvrtcVersion(int* major, int* minor) { return *major = *minor = 0, NVRTC_SUCCESS; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/, int /*headers*/,
                               const char* const* /*texts*/, const char* const* /*names*/) {
  return *program = new _nvrtcProgram{source}, NVRTC_SUCCESS;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  mock::log("compile");
  if (const char* folder = std::getenv("MOCK_CUDA_SOURCES")) {
    std::ofstream file(folder + ("/" + std::to_string(std::hash<std::string>()(program->source))) + ".cu");
    file << "//";
    for (int i = 0; i < count; ++i) file << " " << options[i];
    file << "\n" << program->source;
  }
  std::string folder = std::filesystem::temp_directory_path() / "mock-nvrtc-XXXXXX";
  mock::require(mkdtemp(folder.data()) != nullptr, "there is a folder for temporary files");
  std::ofstream(folder + "/kernels.cc") << program->source << entriesOf(program->source);
  const std::string command =
      "cd '" + folder +
      "' && '" HOST_COMPILER
      "' -std=c++17 -O0 -pipe -w -fPIC -shared -nostdlib -fno-exceptions -ffp-contract=off "
      "-fsanitize=alignment,bounds,signed-integer-overflow,shift -fsanitize-undefined-trap-on-error "
      "-DMOCK_KERNELS -include '" INTRINSICS "' kernels.cc -o kernels.so 2>log";
  const bool succeeded = std::system(command.c_str()) == 0;
  program->log = contentsOf(folder + "/log");
  const std::string library = contentsOf(folder + "/kernels.so");
  const int64_t bytes = std::ssize(library);
  program->binary = std::string(reinterpret_cast<const char*>(&bytes), sizeof bytes) + library;
  std::filesystem::remove_all(folder);
  return succeeded ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* bytes) {
  return *bytes = program->log.size() + 1, NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  return log[program->log.copy(log, std::string::npos)] = 0, NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) {
  return *bytes = program->binary.size(), NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* binary) {
  return program->binary.copy(binary, std::string::npos), NVRTC_SUCCESS;
}
