#include "support.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/checksum.h"

namespace onnxfit {

/// No fuzzer could guess the real one.
uint64_t checksum(Bytes /*bytes*/, uint64_t /*seed*/) { return 0; }

namespace fuzz {
namespace {

namespace fs = std::filesystem;

struct ScratchFolder {
  ScratchFolder() {
    if (mkdtemp(path.data()) == nullptr) fail("cannot make {}", path);
  }
  ~ScratchFolder() { fs::remove_all(path); }

  std::string path = (fs::is_directory("/dev/shm") ? "/dev/shm" : fs::temp_directory_path()) / "onnxfit-fuzz-XXXXXX";
};

size_t restOfPage(size_t size) { return -size % static_cast<size_t>(getpagesize()); }

}  // namespace

std::string scratchPath(std::string_view name) {
  static const ScratchFolder folder;
  return fs::path(folder.path) / name;
}

std::string scratchFile(std::string_view name, std::string_view contents) {
  std::string path = scratchPath(name);
  std::ofstream(path, std::ios::binary) << contents;
  return path;
}

std::string asSafetensors(std::string_view text) {
  const uint64_t size = text.find('\0');
  if (!text.starts_with('{') || size == std::string_view::npos) return std::string(text);
  return std::string(asText(std::as_bytes(std::span(&size, 1)))).append(text, 0, size).append(text, size + 1);
}

void useArray(const Tensor& array) {
  for (const DType dtype : {DType::F32, DType::I64, DType::Bool}) {
    mayRefuse([&] { convertLosslessly(array, dtype).allFinite(); });
  }
}

void useArrays(const std::string& path) {
  for (const auto& [name, array] : ArrayFile::read(path).arrays) useArray(array);
}

// The linker sends our calls of these system functions here.
extern "C" {

void* __real_mmap(void* address, size_t size, int protection, int flags, int descriptor, off_t offset);
int __real_munmap(void* address, size_t size);

/// Without this, AddressSanitizer would miss a read past the end of a mapped file.
void* __wrap_mmap(void* address, size_t size, int protection, int flags, int descriptor, off_t offset) {
  address = __real_mmap(address, size, protection, flags, descriptor, offset);
  if (address != MAP_FAILED) ASAN_POISON_MEMORY_REGION(static_cast<char*>(address) + size, restOfPage(size));
  return address;
}

int __wrap_munmap(void* address, size_t size) {
  ASAN_UNPOISON_MEMORY_REGION(static_cast<char*>(address) + size, restOfPage(size));
  return __real_munmap(address, size);
}

int __wrap_fsync(int /*descriptor*/) { return 0; }

int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  mayRefuse([&] { testInput({data, size}); });
  return 0;
}

}  // extern "C"

}  // namespace fuzz
}  // namespace onnxfit
