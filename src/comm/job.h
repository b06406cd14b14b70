// What the commands need when several processes run them. Without a launcher, each of these is trivial.
#pragma once

#include <exception>

#include "comm/timeout.h"
#include "onnxfit/onnxfit.h"
#include "options/table.h"

namespace onnxfit {

/// Checks `--timeout`.
Timeout timeoutOf(const CommonOptions& options, const Observer& observer);

/// `together`, for a command whose processes watch each other for `--timeout`.
void runJob(const CommonOptions& options, const Observer& observer, const std::function<void()>& work);

/// `together`, but it returns what that would throw, and the processes can go on.
std::exception_ptr faultOf(const std::function<void()>& work);

/// Each process's text, by rank.
std::vector<std::string> fromAllRanks(const std::string& own);
bool isSameOnAllRanks(const std::string& text);
int64_t largestOnAnyRank(int64_t own);

/// Rejects a job whose processes differ in what `describe` gives, and names the first difference. `describe` is only
/// called if there are several processes.
void requireAgreement(const std::function<Settings()>& describe);

}  // namespace onnxfit
