#pragma once

#include "base/system.h"

namespace onnxfit {

/// The machine's memory and swap, the cgroups' limits, and the process's own. `root` holds proc/ and sys/.
std::vector<MemoryPool> memoryPoolsUnder(const std::string& root);

}  // namespace onnxfit
