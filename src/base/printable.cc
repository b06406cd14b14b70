#include "base/printable.h"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cstdint>

namespace onnxfit {
namespace {

/// C0, DEL and C1, and the marks that break a line or reverse the direction of what follows.
bool isControl(uint32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

/// The bytes of the first character. 0 if it is a control code, or not UTF-8.
size_t printableLength(std::string_view text) {
  constexpr std::array<uint32_t, 5> kLeastOfLength = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<uint8_t>(text[0]);
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length == 0) return isControl(lead) ? 0 : 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (const uint8_t next : text.substr(1, length - 1)) {
    if (std::countl_one(next) != 1) return 0;
    code = code << 6 | (next & 0x3fU);
  }
  const bool isValid = code >= kLeastOfLength.at(length) && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff);
  return isValid && !isControl(code) ? length : 0;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const size_t length = printableLength(text);
    shown += length > 0 ? std::string(text.substr(0, length)) : fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    text.remove_prefix(length > 0 ? length : 1);
  }
  return shown;
}

}  // namespace onnxfit
