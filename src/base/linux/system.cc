#include "base/system.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/limits.h>
#include <linux/magic.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <utility>

#include "base/linux/cgroup.h"
#include "base/linux/memory_pools.h"

namespace onnxfit {

std::vector<int> affinity() {
  cpu_set_t mask;
  std::vector<int> cores;
  if (sched_getaffinity(0, sizeof(mask), &mask) != 0) return cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &mask)) cores.push_back(core);
  }
  return cores;
}

void setAffinity(const std::vector<int>& cores) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int core : cores) CPU_SET(core, &mask);
  sched_setaffinity(0, sizeof(mask), &mask);
}

std::pair<int, int> placeOfCore(int core) {
  const auto number = [&](std::string_view name) {
    int found = 0;
    std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/{}", core, name)) >> found;
    return found;
  };
  return {number("physical_package_id"), number("core_id")};
}

int currentCore() noexcept { return sched_getcpu(); }

void leaveCore(int core) noexcept {
  cpu_set_t allowed;
  if (core < 0 || sched_getcpu() != core || sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof(others), &others) == 0) sched_setaffinity(0, sizeof(allowed), &allowed);
}

std::optional<int64_t> coreQuota() { return cgroupCores(); }

int64_t secondLevelCacheBytes() { return std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 0); }

std::function<bool()> lifeSignsOfThisThread() {
  clockid_t clock{};
  pthread_getcpuclockid(pthread_self(), &clock);
  return [clock, path = fmt::format("/proc/self/task/{}/stat", gettid()), before = int64_t{0}]() mutable {
    timespec used{};
    if (clock_gettime(clock, &used) != 0) return true;
    const int64_t nanoseconds = used.tv_sec * 1'000'000'000 + used.tv_nsec;
    if (std::exchange(before, nanoseconds) != nanoseconds) return true;
    std::string status;
    std::getline(std::ifstream(path), status);
    // The state's letter follows the thread's name, which is in parentheses.
    const size_t nameEnd = status.rfind(") ");
    return nameEnd != std::string::npos && (status[nameEnd + 2] == 'R' || status[nameEnd + 2] == 'D');
  };
}

std::vector<MemoryPool> memoryPools() { return memoryPoolsUnder("/"); }

int64_t residentBytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

void preferHugePages(std::span<std::byte> mapping) { madvise(mapping.data(), mapping.size(), MADV_HUGEPAGE); }

std::string programPath() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored);
}

bool keepsFilesInMemory(const std::string& folder) {
  struct statfs about {};
  return statfs(folder.c_str(), &about) == 0 && about.f_type == TMPFS_MAGIC;
}

int reserveOnDisk(int descriptor, int64_t bytes) { return posix_fallocate(descriptor, 0, bytes); }

void copyAccessList(const std::string& from, int descriptor) {
  constexpr const char* kAccessList = "system.posix_acl_access";
  std::string list(XATTR_SIZE_MAX, '\0');
  if (const ssize_t size = getxattr(from.c_str(), kAccessList, list.data(), list.size()); size > 0) {
    fsetxattr(descriptor, kAccessList, list.data(), size, 0);
  } else {
    fremovexattr(descriptor, kAccessList);  // The folder may have given it one.
  }
}

bool readWithoutWaiting(int descriptor, std::span<std::byte> to, int64_t offset) {
  const iovec whole{to.data(), to.size()};
  return preadv2(descriptor, &whole, 1, offset, RWF_NOWAIT) == std::ssize(to);
}

void prefetchFile(int descriptor, int64_t offset, int64_t bytes) {
  posix_fadvise(descriptor, offset, bytes, POSIX_FADV_WILLNEED);
}

timespec modificationTime(const struct stat& status) { return status.st_mtim; }

}  // namespace onnxfit
