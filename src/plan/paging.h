// A tensor that lies in a file needs to be in memory only while it is used.
#pragma once

#include "plan/memory.h"

namespace onnxfit {

/// A stretch of steps for which a buffer stays in memory.
struct Residence {
  int buffer;
  int firstStep;
  int lastStep;
};

/// For the offloaded buffers, and the States that `isPaged`.
std::vector<Residence> planResidences(const MemoryPlan& memory, const std::function<bool(const std::string&)>& isPaged);

/// The most bytes of them that are in memory at once.
int64_t peakResidentBytes(const MemoryPlan& memory, const std::vector<Residence>& residences);

}  // namespace onnxfit
