#include "base/error.h"

namespace onnxfit {

std::string quotedList(const std::vector<std::string>& names) {
  constexpr size_t kMostShown = 8;
  if (names.empty()) return "none";
  std::string list;
  for (size_t i = 0; i < names.size() && i < kMostShown; ++i) list += fmt::format("{}\"{}\"", i ? ", " : "", names[i]);
  if (names.size() > kMostShown) list += fmt::format(" and {} more", names.size() - kMostShown);
  return list;
}

}  // namespace onnxfit
