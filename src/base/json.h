#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "base/limits.h"

namespace onnxfit {

/// JSON from a file. The result is "discarded" if the text is not JSON, or nests too deep: the library copies,
/// compares and prints by recursion.
inline nlohmann::json parseJson(std::string_view text) {
  int64_t depth = 0;
  bool isInString = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') isInString = !isInString;
    if (isInString) continue;
    if (c == ']' || c == '}') --depth;
    if ((c == '[' || c == '{') && ++depth > kDeepestNesting) return nlohmann::json::value_t::discarded;
  }
  return nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
}

}  // namespace onnxfit
