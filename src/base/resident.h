#pragma once

#include <cstdint>

namespace onnxfit {

/// The memory that this process has in use now, with the pages of mapped files.
int64_t residentBytes();

}  // namespace onnxfit
