#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace onnxfit {

/// Something that bounds the memory which this process can still get.
struct MemoryPool {
  std::string name;      ///< For messages.
  std::string identity;  ///< One word, and the same in just the processes that draw on this pool.
  int64_t freeBytes;
  bool countsUnusedPages = false;  ///< Then it is the allocation that fails, and nothing is killed.
};

/// The machine's memory and swap, the cgroups' limits, and the process's own. `root` holds proc/ and sys/.
std::vector<MemoryPool> memoryPools(const std::string& root = "/");

}  // namespace onnxfit
