#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace onnxfit {

/// The memory that this process has in use now, with the pages of mapped files.
int64_t residentBytes();

/// The number after `name`, in one of the kernel's files whose lines each begin with a name and a number.
std::optional<int64_t> numberAfter(std::string_view name, const std::string& path);

}  // namespace onnxfit
