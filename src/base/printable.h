#pragma once

#include <string>
#include <string_view>

namespace onnxfit {

/// One line of text that cannot steer a terminal. Control codes, line breaks included, and bytes that are not UTF-8
/// become `\x1b` and the like.
std::string printable(std::string_view text);

}  // namespace onnxfit
