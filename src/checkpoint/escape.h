// Names in an ONNX file are any bytes, while JSON holds only UTF-8 and safetensors keeps one key for itself.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace onnxfit {

/// Writes '%', each byte that is not printable ASCII, and the first byte of "__metadata__" as in a URL: "%C3".
std::string percentEscaped(std::string_view bytes);

/// The inverse, or none for a text that `percentEscaped` never gives. So two texts never stand for the same bytes.
std::optional<std::string> percentUnescaped(std::string_view text);

}  // namespace onnxfit
