#include "checkpoint/escape.h"

#include <charconv>

#include "base/error.h"
#include "data/safetensors.h"

namespace onnxfit {

std::string percentEscaped(std::string_view bytes) {
  const bool isReserved = bytes == kSafetensorsMetadata;
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte < ' ' || byte > '~' || byte == '%' || (isReserved && text.empty())) {
      text += fmt::format("%{:02X}", byte);
    } else {
      text += static_cast<char>(byte);
    }
  }
  return text;
}

std::optional<std::string> percentUnescaped(std::string_view text) {
  std::string bytes;
  for (size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<unsigned char>(text[i]);
    if (byte == '%' && i + 2 < text.size()) {
      std::from_chars(text.data() + i + 1, text.data() + i + 3, byte, 16);
      i += 2;
    }
    bytes += static_cast<char>(byte);
  }
  if (percentEscaped(bytes) != text) return std::nullopt;
  return bytes;
}

}  // namespace onnxfit
