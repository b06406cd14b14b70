#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "onnxfit/error.h"

namespace onnxfit {

/// Our messages name options as flags. A front end whose users spell them otherwise, as Python's do, sets this once. It
/// is given our own wording only, and never the names and paths that go into a message.
inline std::string (*spellOptions)(std::string_view wording) = [](std::string_view text) { return std::string(text); };

/// `fmt::format`, for text that a user will read.
template <class... Args>
std::string formatMessage(fmt::format_string<Args...> wording, Args&&... args) {
#if FMT_VERSION >= 100000
  const fmt::string_view text = wording.get();
#else
  const fmt::string_view text = wording;
#endif
  return fmt::vformat(spellOptions({text.data(), text.size()}), fmt::make_format_args(args...));
}

/// Reports a fault in what the user gave us.
template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> wording, Args&&... args) {
  throw UserError(formatMessage(wording, std::forward<Args>(args)...));
}

/// Reports a broken assumption of our own, or a failure of the machine.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> wording, Args&&... args) {
  throw Error(formatMessage(wording, std::forward<Args>(args)...));
}

/// Runs `work`, and puts `place` in front of any fault of the user's that it reports.
template <class Work>
decltype(auto) within(std::string_view place, Work&& work) {
  try {
    return work();
  } catch (const UserError& error) {
    reject("{}: {}", place, error.what());
  }
}

/// `"a", "b", "c"` for a message, cut short when there are many.
std::string quotedList(const std::vector<std::string>& names);

}  // namespace onnxfit
