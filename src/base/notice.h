#pragma once

#include "base/error.h"
#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// Tells the user something that is no fault.
template <class... Args>
void notify(const Observer& observer, fmt::format_string<Args...> wording, Args&&... args) {
  if (observer.notice) observer.notice(formatMessage(wording, std::forward<Args>(args)...));
}

}  // namespace onnxfit
