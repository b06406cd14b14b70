#include "comm/job.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "base/file.h"
#include "comm/launch.h"

namespace onnxfit {
namespace {

/// Each name and each value ends in a zero byte.
std::string serialise(const Settings& settings) {
  std::string text;
  for (const auto& [name, value] : settings) text.append(name).append(1, '\0').append(value).append(1, '\0');
  return text;
}

std::string valueIn(const std::string& serialised, const std::string& name) {
  const size_t found = ('\0' + serialised).find('\0' + name + '\0');
  return found == std::string::npos ? "" : serialised.c_str() + found + name.size() + 1;
}

}  // namespace

int64_t rank() { return findLaunch().value_or(Launch{}).rank; }

void together(const std::function<void()>& work) { findLaunch() ? jobCommunicator().together(work) : work(); }

std::exception_ptr faultOf(const std::function<void()>& work) {
  try {
    together(work);
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

Timeout timeoutOf(const CommonOptions& options, const Observer& observer) {
  if (options.timeout != 0 && !(options.timeout >= 1)) reject("--timeout must be at least 1 second, or 0 for none");
  return {options.timeout, observer.stall};
}

void runJob(const CommonOptions& options, const Observer& observer, const std::function<void()>& work) {
  together([&] {
    const Timeout timeout = timeoutOf(options, observer);
    findLaunch() ? jobCommunicator().watched(timeout, work) : work();
  });
}

std::vector<std::string> fromAllRanks(const std::string& own) {
  return findLaunch() ? jobCommunicator().gatherText(own) : std::vector{own};
}

void requireAgreement(const std::function<Settings()>& describe) {
  if (!findLaunch()) return;
  const Settings own = describe();
  const std::vector<std::string> all = jobCommunicator().gatherText(serialise(own));
  for (size_t other = 1; other < all.size(); ++other) {
    if (all[other] == all[0]) continue;
    for (const auto& [name, ignored] : own) {
      const std::string first = valueIn(all[0], name);
      const std::string theirs = valueIn(all[other], name);
      if (first == theirs) continue;
      reject(
          "the ranks disagree on {}: rank 0 has \"{}\" and rank {} has \"{}\". Give every rank the same command and "
          "the same files.",
          spellOptions(name), first, other, theirs);
    }
    reject("rank {} runs another command than rank 0. Give every rank the same one.", other);
  }
}

bool isSameOnAllRanks(const std::string& text) {
  const std::vector<std::string> all = fromAllRanks(std::to_string(checksum(asBytes(text))));
  return std::ranges::count(all, all[0]) == std::ssize(all);
}

int64_t largestOnAnyRank(int64_t own) { return findLaunch() ? jobCommunicator().greatest(own) : own; }

}  // namespace onnxfit
