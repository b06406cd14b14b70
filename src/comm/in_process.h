#pragma once

#include <vector>

#include "comm/transport.h"

namespace onnxfit {

/// Transports, by rank, for replicas that are threads of this process.
std::vector<std::unique_ptr<Transport>> connectInProcess(int64_t replicas);

}  // namespace onnxfit
