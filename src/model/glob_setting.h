#pragma once

#include <charconv>
#include <optional>
#include <string>

namespace onnxfit {

/// The value of an option of the form GLOB:NUMBER.
template <class Number>
struct GlobSetting {
  /// None for any other form.
  static std::optional<GlobSetting> parse(const std::string& text) {
    // The last colon, because names such as "onnx::Gather_5" have their own.
    const size_t colon = text.rfind(':');
    if (colon == std::string::npos) return std::nullopt;
    GlobSetting setting{text.substr(0, colon)};
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data() + colon + 1, end, setting.number);
    return error == std::errc() && stop == end ? std::optional(setting) : std::nullopt;
  }

  std::string glob;
  Number number = 0;
};

}  // namespace onnxfit
