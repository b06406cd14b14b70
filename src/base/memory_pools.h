#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace onnxfit {

/// One bound on the memory that is available to this process.
struct MemoryPool {
  std::string name;      ///< For messages.
  std::string identity;  ///< One word, shared by exactly the processes that draw on this pool.
  int64_t freeBytes;
  bool countsUnusedPages = false;  ///< If so, an excess fails the allocation instead of killing the process.
};

/// The machine's memory and swap, the cgroups' limits, and the process's own. `root` holds proc/ and sys/.
std::vector<MemoryPool> memoryPools(const std::string& root = "/");

}  // namespace onnxfit
