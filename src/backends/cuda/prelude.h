#pragma once

#include <string_view>

namespace onnxfit::cuda {

/// The CUDA C++ in front of every generated kernel. It includes no header, so that NVRTC needs no toolkit folder.
extern const std::string_view kPrelude;

}  // namespace onnxfit::cuda
