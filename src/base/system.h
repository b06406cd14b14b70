// All that onnxfit asks of the operating system beyond POSIX. linux/ answers on Linux. posix/system.cc answers
// anywhere, at the cost of some speed and some early warnings, and is the one file that a port would replace.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace onnxfit {

/// The cores that the calling thread may run on, or none if the system does not tell.
std::vector<int> affinity();
/// Only speed depends on it, so a refusal is no error.
void setAffinity(const std::vector<int>& cores);
/// A core's socket, and the physical core of which it may be a hyperthread.
std::pair<int, int> placeOfCore(int core);
/// Negative if the system does not tell.
int currentCore() noexcept;
/// Moves the calling thread off this core, if it is there, and leaves it free to return.
void leaveCore(int core) noexcept;
/// The cores' worth of time that this process may use.
std::optional<int64_t> coreQuota();
/// 0 if the system does not tell.
int64_t secondLevelCacheBytes();

/// A function by which another thread can tell whether the calling one has run since it last asked, or is only waiting
/// for a core or for a disk.
std::function<bool()> lifeSignsOfThisThread();

/// One bound on the memory that is available to this process.
struct MemoryPool {
  std::string name;      ///< For messages.
  std::string identity;  ///< One word, shared by exactly the processes that draw on this pool.
  int64_t freeBytes;
  bool countsUnusedPages = false;  ///< If so, an excess fails the allocation instead of killing the process.
};
std::vector<MemoryPool> memoryPools();
/// The memory that this process has in use now, with the pages of mapped files.
int64_t residentBytes();
void preferHugePages(std::span<std::byte> mapping);

/// Empty if the system does not tell.
std::string programPath();
bool keepsFilesInMemory(const std::string& folder);
/// Makes a file this long, with its room on the disk taken if the system can. Returns 0 or an errno.
int reserveOnDisk(int descriptor, int64_t bytes);
/// Gives an open file the access control list of another, or none.
void copyAccessList(const std::string& from, int descriptor);
/// False unless all of it could be read from the system's cache.
bool readWithoutWaiting(int descriptor, std::span<std::byte> to, int64_t offset);
void prefetchFile(int descriptor, int64_t offset, int64_t bytes);
timespec modificationTime(const struct stat& status);

}  // namespace onnxfit
