// The answers that need nothing beyond POSIX.
#include "base/system.h"

#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>

namespace onnxfit {

std::vector<int> affinity() { return {}; }
void setAffinity(const std::vector<int>& /*cores*/) {}
std::pair<int, int> placeOfCore(int core) { return {0, core}; }
int currentCore() noexcept { return -1; }
void leaveCore(int /*core*/) noexcept {}
std::optional<int64_t> coreQuota() { return std::nullopt; }
int64_t secondLevelCacheBytes() { return 0; }

// A replica that hangs is then not told from a slow one.
std::function<bool()> lifeSignsOfThisThread() {
  return [] { return true; };
}

std::vector<MemoryPool> memoryPools() { return {}; }

// The most so far has to stand in for the present amount.
int64_t residentBytes() {
  constexpr int64_t kKilobyte = 1024;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * kKilobyte;
}

void preferHugePages(std::span<std::byte> /*mapping*/) {}

std::string programPath() { return ""; }
bool keepsFilesInMemory(const std::string& /*folder*/) { return false; }
int reserveOnDisk(int descriptor, int64_t bytes) { return ftruncate(descriptor, bytes) == 0 ? 0 : errno; }
void copyAccessList(const std::string& /*from*/, int /*descriptor*/) {}
bool readWithoutWaiting(int /*descriptor*/, std::span<std::byte> /*to*/, int64_t /*offset*/) { return false; }
void prefetchFile(int /*descriptor*/, int64_t /*offset*/, int64_t /*bytes*/) {}
timespec modificationTime(const struct stat& status) { return {status.st_mtime, 0}; }

}  // namespace onnxfit
