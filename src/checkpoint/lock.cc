#include "checkpoint/lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <fstream>
#include <system_error>
#include <thread>

#include "base/error.h"
#include "checkpoint/folder.h"

namespace onnxfit {
namespace {

using namespace std::chrono_literals;

/// How long to wait for the lock, since a job that has just been killed may take a moment to exit.
constexpr auto kLongestWait = 2s;

/// Writes the holder's process and host into the lock file. That only informs others, so errors are ignored.
void sign(int descriptor) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string line = fmt::format("process {} on {}\n", getpid(), host.data());
  [[maybe_unused]] const auto written = pwrite(descriptor, line.data(), line.size(), 0);
}

std::string describeHolder(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line.empty() ? "" : fmt::format(" ({})", line);
}

}  // namespace

FolderLock::FolderLock(const std::string& folder) : path_(pathIn(folder, ".lock")) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (!tryToTake()) {
    if (std::chrono::steady_clock::now() > deadline) {
      reject("another run{} is using {}. Wait for it to end, or choose another --checkpoint folder.",
             describeHolder(path_), folder);
    }
    std::this_thread::sleep_for(20ms);
  }
  sign(descriptor_);
}

FolderLock::~FolderLock() {
  if (isStillAtItsPath()) unlink(path_.c_str());
  close(descriptor_);
}

// The lock is on a file, not on the folder itself, because only a file's lock reaches other machines over NFS.
bool FolderLock::tryToTake() {
  descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
  if (descriptor_ < 0) {
    reject("cannot write {}: {}. Choose a folder that you may write to.", path_,
           std::generic_category().message(errno));
  }
  isEnforced_ = flock(descriptor_, LOCK_EX | LOCK_NB) == 0;
  // The last holder may have removed the file since it was opened.
  if (isEnforced_ ? isStillAtItsPath() : errno != EWOULDBLOCK) return true;
  close(descriptor_);
  return false;
}

bool FolderLock::isStillAtItsPath() const {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor_, &opened) == 0 && stat(path_.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
}

}  // namespace onnxfit
