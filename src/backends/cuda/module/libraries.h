// The libraries on top of the driver. Each expects its GPU to be the calling thread's.
#pragma once

#include "backends/cuda/device.h"

namespace onnxfit::cuda {

template <class Problem>
using Planner = std::function<std::unique_ptr<LibraryCall>(const Problem&)>;

/// A planner must outlive its calls.
Planner<Product> openCublas(Device& device);
Planner<OperationGraph> openCudnn(Device& device);

/// `architecture` is 80 for sm_80.
std::string nvrtcIdentity(int architecture);
std::string compileWithNvrtc(const std::string& source, int architecture);

}  // namespace onnxfit::cuda
