#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace onnxfit {

/// The number after `name`, in one of the kernel's files whose lines each begin with a name and a number.
std::optional<int64_t> numberAfter(std::string_view name, const std::string& path);

/// The cores' worth of time that this process may use, under either version of cgroups: the tightest quota of its own
/// group and those above it. `root` is the folder that holds proc/ and sys/.
std::optional<int64_t> cgroupCores(const std::string& root = "/");

/// A group with a limit on memory, which this process is in or below.
struct CgroupMemory {
  std::string folder;
  int64_t freeBytes;                 ///< Counts cached files as free, since the system can evict them.
  std::optional<int64_t> swapBytes;  ///< Set if swap has a limit too.
};
std::vector<CgroupMemory> cgroupMemory(const std::string& root = "/");

}  // namespace onnxfit
