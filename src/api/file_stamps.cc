#include "api/file_stamps.h"

#include <sys/stat.h>

#include "base/error.h"
#include "base/system.h"

namespace onnxfit {
namespace {

/// Which file a path leads to, and then its size and time. Empty if there is none.
Ints stampOf(const std::filesystem::path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return {};
  return {static_cast<int64_t>(status.st_ino), status.st_size, modificationTime(status).tv_sec,
          modificationTime(status).tv_nsec};
}

}  // namespace

FileStamps::FileStamps(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    if (!path.empty()) stamps_[std::filesystem::absolute(path)] = stampOf(path);
  }
}

void FileStamps::requireUnchanged() const {
  for (const auto& [path, before] : stamps_) {
    const Ints now = stampOf(path);
    if (now.empty() || before.empty() || now[0] != before[0] || now == before) continue;
    reject("{} has been overwritten since this model was read from it. Read it again.", path.string());
  }
}

}  // namespace onnxfit
