#include "base/resident.h"

#include <unistd.h>

#include <fstream>

namespace onnxfit {

int64_t residentBytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

}  // namespace onnxfit
