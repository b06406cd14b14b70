#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace onnxfit {

/// The cores' worth of time that this process may use, under either version of cgroups: the tightest quota of its own
/// group and those above it. `root` is the folder that holds proc/ and sys/.
std::optional<int64_t> cgroupCores(const std::string& root = "/");

}  // namespace onnxfit
