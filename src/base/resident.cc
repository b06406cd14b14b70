#include "base/resident.h"

#include <unistd.h>

#include <fstream>
#include <sstream>

namespace onnxfit {

int64_t residentBytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

std::optional<int64_t> numberAfter(std::string_view name, const std::string& path) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string first;
    int64_t number = 0;
    if (std::istringstream(line) >> first >> number && first == name) return number;
  }
  return std::nullopt;
}

}  // namespace onnxfit
