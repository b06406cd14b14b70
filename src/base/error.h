#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "onnxfit/error.h"

namespace onnxfit {

/// Reports a fault in what the user gave us.
template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> message, Args&&... args) {
  throw UserError(fmt::format(message, std::forward<Args>(args)...));
}

/// Reports a broken assumption of our own, or a failure of the machine.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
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
