#include "base/pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/system.h"

namespace onnxfit {
namespace {

void advise(Bytes mapped, int advice) {
  static const auto kPageBytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t early = reinterpret_cast<uintptr_t>(mapped.data()) % kPageBytes;
  if (!mapped.empty()) madvise(const_cast<std::byte*>(mapped.data()) - early, mapped.size() + early, advice);
}

}  // namespace

std::shared_ptr<std::byte> mapScratchFile(const std::string& folder, int64_t bytes) {
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  std::string path = folder + "/onnxfit-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  int fault = descriptor < 0 ? errno : 0;
  if (fault == 0) unlink(path.c_str());
  if (fault == 0) fault = reserveOnDisk(descriptor, bytes);
  void* mapping = fault == 0 ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0) : MAP_FAILED;
  if (fault == 0 && mapping == MAP_FAILED) fault = errno;
  if (descriptor >= 0) close(descriptor);
  if (fault != 0) {
    reject("cannot offload {} MB more to {}: {}. Give --offload a folder with room that you may write to.",
           ceilDiv(bytes, 1'000'000), folder, std::generic_category().message(fault));
  }
  return {static_cast<std::byte*>(mapping), [=](std::byte* start) { munmap(start, bytes); }};
}

std::string folderOnDisk() {
  std::error_code ignored;
  for (const std::string& folder : {std::filesystem::temp_directory_path(ignored).string(), std::string("/var/tmp")}) {
    if (access(folder.c_str(), W_OK) == 0 && !keepsFilesInMemory(folder)) return folder;
  }
  return "";
}

void fetchPages(Bytes mapped) { advise(mapped, MADV_WILLNEED); }
void dropPages(Bytes mapped) { advise(mapped, MADV_DONTNEED); }

}  // namespace onnxfit
