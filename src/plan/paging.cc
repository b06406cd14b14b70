#include "plan/paging.h"

#include <algorithm>

namespace onnxfit {

std::vector<Residence> planResidences(const MemoryPlan& memory,
                                      const std::function<bool(const std::string&)>& isPaged) {
  // A buffer that is needed again this soon stays.
  constexpr int kLongestWait = 8;
  std::vector<Residence> residences;
  for (int i = 0; i < std::ssize(memory.buffers); ++i) {
    const Buffer& buffer = memory.buffers[i];
    if (buffer.space != Buffer::Space::Offloaded && (buffer.space != Buffer::Space::State || !isPaged(buffer.state)))
      continue;
    for (const int step : buffer.uses) {
      if (residences.empty() || residences.back().buffer != i || step > residences.back().lastStep + kLongestWait)
        residences.push_back({i, step, step});
      residences.back().lastStep = step;
    }
  }
  return residences;
}

int64_t peakResidentBytes(const MemoryPlan& memory, const std::vector<Residence>& residences) {
  std::map<int, int64_t> changes;
  for (const auto& [buffer, first, last] : residences) {
    changes[first] += memory.buffers[buffer].bytes;
    changes[last + 1] -= memory.buffers[buffer].bytes;
  }
  int64_t resident = 0;
  int64_t peak = 0;
  for (const auto& [step, change] : changes) peak = std::max(peak, resident += change);
  return peak;
}

}  // namespace onnxfit
