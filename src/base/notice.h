#pragma once

#include "base/error.h"
#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// Tells the user something that is no fault.
template <class... Args>
void notify(const Observer& observer, fmt::format_string<Args...> wording, Args&&... args) {
  if (observer.notice) observer.notice(formatMessage(wording, std::forward<Args>(args)...));
}

/// The same, for what the user must not miss: the result may not be the one that was meant, or there is something to
/// do.
template <class... Args>
void warn(const Observer& observer, fmt::format_string<Args...> wording, Args&&... args) {
  const auto& hear = observer.warning ? observer.warning : observer.notice;
  if (hear) hear(formatMessage(wording, std::forward<Args>(args)...));
}

}  // namespace onnxfit
