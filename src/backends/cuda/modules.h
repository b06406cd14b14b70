// NVIDIA's libraries lie behind modules that are loaded on demand, so that a machine without a GPU needs none of them.
#pragma once

#include "backends/cuda/device.h"

namespace onnxfit::cuda {

/// This rank's GPU. Rejects a machine without a driver, a device, the module or one of its libraries, and says which.
std::unique_ptr<Device> openDevice();

std::unique_ptr<Network> openNetwork(Device& device);

}  // namespace onnxfit::cuda
