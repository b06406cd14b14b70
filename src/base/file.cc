#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>

#include "base/error.h"
#include "base/system.h"

namespace onnxfit {
namespace {

std::string lastError() { return std::generic_category().message(errno); }

/// The name is random, because a process id is shared by threads, and by containers that write to one folder.
std::string partialPathFor(const std::string& path) {
  return fmt::format("{}.{:08x}.partial", path, std::random_device()());
}

/// As far as this user and the file system allow. The new file is never open to more users than the old one.
void copyPermissions(const std::string& from, const struct stat& status, int descriptor) {
  const bool hasGroup = fchown(descriptor, status.st_uid, status.st_gid) == 0 ||
                        fchown(descriptor, static_cast<uid_t>(-1), status.st_gid) == 0;
  copyAccessList(from, descriptor);
  // Another group gets only what everyone had.
  const mode_t mode = status.st_mode & ACCESSPERMS;
  fchmod(descriptor, hasGroup ? mode : mode & (~S_IRWXG | (mode & S_IRWXO) << 3));
}

}  // namespace

std::shared_ptr<const MappedFile> MappedFile::open(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) reject("{}: cannot open it: {}. Check the path.", path, lastError());
  if (!S_ISREG(status.st_mode)) reject("{}: this is a folder, a pipe or a device. Give the path of a file.", path);
  if (status.st_size == 0) reject("{}: the file is empty. Copy or download it again.", path);
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) reject("{}: cannot open it: {}. Check its permissions.", path, lastError());
  const auto size = static_cast<size_t>(status.st_size);
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const std::string problem = address == MAP_FAILED ? lastError() : "";
  close(descriptor);
  if (!problem.empty()) fail("{}: cannot map it into memory: {}", path, problem);
  return std::make_shared<MappedFile>(Bytes(static_cast<const std::byte*>(address), size));
}

std::shared_ptr<const MappedFile> MappedFile::copyOf(Bytes bytes) {
  void* address = mmap(nullptr, bytes.size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  copyBytes(bytes, static_cast<std::byte*>(address));
  return std::make_shared<MappedFile>(Bytes(static_cast<const std::byte*>(address), bytes.size()));
}

MappedFile::~MappedFile() { munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size()); }

void MappedFile::releasePages() const { madvise(const_cast<std::byte*>(bytes_.data()), bytes_.size(), MADV_DONTNEED); }

AtomicFile::AtomicFile(std::string path, const std::string& like)
    : path_(std::move(path)), partialPath_(partialPathFor(path_)) {
  struct stat status {};
  const bool replaces = stat(path_.c_str(), &status) == 0;
  // Renaming over a device would replace the device itself.
  if (path_.empty() || (replaces && !S_ISREG(status.st_mode))) {
    reject("cannot write \"{}\": it is a folder or a device. Give the path of a file.", path_);
  }
  const bool inherits = replaces || stat(like.c_str(), &status) == 0;
  // Never open an existing file of this name: a link would lead the bytes elsewhere, and a pipe would block.
  descriptor_ = ::open(partialPath_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, inherits ? 0600 : 0666);
  if (descriptor_ < 0) {
    reject("cannot write {}: {}. Choose a folder that exists and that you may write to.", path_, lastError());
  }
  if (inherits) copyPermissions(replaces ? path_ : like, status, descriptor_);
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  unlink(partialPath_.c_str());
}

void AtomicFile::write(Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail("cannot write {}: {}", path_, lastError());
    if (written > 0) bytes = bytes.subspan(written);
  }
}

void AtomicFile::writeAt(int64_t offset, Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno != EINTR) fail("cannot write {}: {}", path_, lastError());
    if (written <= 0) continue;
    bytes = bytes.subspan(written);
    offset += written;
  }
}

void AtomicFile::commit() {
  if (fsync(descriptor_) != 0 || rename(partialPath_.c_str(), path_.c_str()) != 0) {
    fail("cannot write {}: {}", path_, lastError());
  }
  const std::string folder = std::filesystem::absolute(path_).parent_path();
  if (access(folder.c_str(), R_OK) == 0) syncFolder(folder);
}

void syncFolder(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail("cannot open {}: {}", path, lastError());
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  const std::string problem = fsync(descriptor) != 0 && errno != EINVAL ? lastError() : "";
  close(descriptor);
  if (!problem.empty()) fail("cannot write {}: {}", path, problem);
}

void checkWritable(const std::string& path) { const AtomicFile trial(path); }

void refuseOverwrite(const std::string& output, const std::vector<std::string>& others) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  for (const std::string& other : others) {
    if (output.empty() || other.empty()) continue;
    if (fs::equivalent(output, other, ignored) ||
        fs::absolute(output, ignored).lexically_normal() == fs::absolute(other, ignored).lexically_normal()) {
      reject("writing {} would overwrite {}. Choose another path.", output, other);
    }
  }
}

}  // namespace onnxfit
