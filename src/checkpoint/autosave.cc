#include "checkpoint/autosave.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "base/error.h"
#include "checkpoint/folder.h"
#include "checkpoint/lock.h"

namespace onnxfit {

namespace fs = std::filesystem;

std::string autosaveFolderOf(const std::string& output) { return output + ".autosave"; }

std::string makeAutosaveFolder(const std::string& folder) {
  std::string earlier;
  if (!savedStepsIn(folder).empty()) {
    const FolderLock lock(folder);
    std::error_code error;
    for (int number = 1; earlier.empty() || fs::exists(earlier, error); ++number)
      earlier = fmt::format("{}-{}", folder, number);
    fs::rename(folder, earlier, error);
    if (error) fail("cannot rename {} to {}: {}", folder, earlier, error.message());
  }
  // The output that it stands in for may be private. If this fails, the save says why.
  mkdir(folder.c_str(), S_IRWXU);
  return earlier;
}

void removeAutosaveFolder(const std::string& folder) {
  try {
    const FolderLock lock(folder);
    clearInterruptedSaves(folder);
    keepNewest(folder, 0);
  } catch (const Error&) {
    return;  // Another run has taken the folder, or it has gone.
  }
  rmdir(folder.c_str());
}

}  // namespace onnxfit
