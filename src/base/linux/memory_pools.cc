#include "base/linux/memory_pools.h"

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <random>

#include "base/linux/cgroup.h"

namespace onnxfit {
namespace {

constexpr int64_t kKilobyte = 1024;

std::string newIdentity() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

/// Identifies the kernel, not the host name: containers on one machine have host names of their own.
std::string machineIdentity(const std::string& root) {
  std::string identity;
  std::ifstream(root + "/proc/sys/kernel/random/boot_id") >> identity;
  return identity.empty() ? newIdentity() : identity;
}

}  // namespace

std::vector<MemoryPool> memoryPoolsUnder(const std::string& root) {
  std::vector<MemoryPool> pools;
  const std::string machine = machineIdentity(root);
  const int64_t swap = kKilobyte * numberAfter("SwapFree:", root + "/proc/meminfo").value_or(0);
  if (const auto available = numberAfter("MemAvailable:", root + "/proc/meminfo")) {
    pools.push_back({"the machine", machine, kKilobyte * *available + swap});
  }
  for (const auto& [folder, freeBytes, swapBytes] : cgroupMemory(root)) {
    // The inode identifies the cgroup, because containers see different groups under one path.
    struct stat status {};
    stat(folder.c_str(), &status);
    pools.push_back({"the cgroup " + folder, fmt::format("{}/{}", machine, status.st_ino),
                     freeBytes + std::min(swap, swapBytes.value_or(swap))});
  }
  const auto addLimit = [&](auto resource, const char* name, const char* used) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur > rlim_t{1} << 62) return;
    const int64_t usedBytes = kKilobyte * numberAfter(used, root + "/proc/self/status").value_or(0);
    pools.push_back(
        {name, newIdentity(), static_cast<int64_t>(limit.rlim_cur) - usedBytes, /*countsUnusedPages=*/true});
  };
  addLimit(RLIMIT_AS, "the limit of ulimit -v", "VmSize:");
  addLimit(RLIMIT_DATA, "the limit of ulimit -d", "VmData:");
  return pools;
}

}  // namespace onnxfit
