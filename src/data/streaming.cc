#include "data/streaming.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <system_error>

#include "base/error.h"
#include "base/system.h"

namespace onnxfit {
namespace {

using OpenFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

std::string lastError() { return std::generic_category().message(errno); }

}  // namespace

/// A file that is both mapped and open. Passes read the mapping. Scattered rows are read through the descriptor,
/// because to touch one byte of a mapping can make 2 MiB around it resident.
class StreamedFile {
 public:
  StreamedFile(std::shared_ptr<const MappedFile> mapping, OpenFile stream)
      : mapping_(std::move(mapping)), stream_(std::move(stream)), descriptor_(fileno(stream_.get())), stamp_(stamp()) {}

  const MappedFile& mapping() const { return *mapping_; }
  bool holds(Bytes part) const {
    const Bytes all = mapping_->bytes();
    return std::less_equal()(all.data(), part.data()) && std::less()(part.data(), all.data() + all.size());
  }
  bool hasWaited() const { return hasWaited_; }

  void requireUnchanged() const {
    if (stamp() != stamp_) rejectChange();
  }

  void copy(Bytes part, std::byte* to) const {
    if (!hasWaited_ && readWithoutWaiting(descriptor_, {to, part.size()}, offsetOf(part))) return;
    hasWaited_ = true;
    while (!part.empty()) {
      const ssize_t count = pread(descriptor_, to, part.size(), offsetOf(part));
      if (count == 0) rejectChange();
      if (count < 0 && errno != EINTR) fail("cannot read the data file: {}", lastError());
      if (count < 0) continue;
      part = part.subspan(count);
      to += count;
    }
  }

  void prefetch(Bytes part) const { prefetchFile(descriptor_, offsetOf(part), std::ssize(part)); }

  /// With the neighbours that may have been mapped along with it.
  void release(Bytes part) const {
    constexpr int64_t kHugePage = 2 << 20;
    const Bytes all = mapping_->bytes();
    const int64_t begin = offsetOf(part) / kHugePage * kHugePage;
    const int64_t end = std::min(roundUp(offsetOf(part) + std::ssize(part), kHugePage), std::ssize(all));
    madvise(const_cast<std::byte*>(all.data() + begin), end - begin, MADV_DONTNEED);
  }

 private:
  [[noreturn]] static void rejectChange() {
    reject("the data file was changed while it was being read. Leave it as it is until the run ends.");
  }

  int64_t offsetOf(Bytes part) const { return part.data() - mapping_->bytes().data(); }

  Ints stamp() const {
    struct stat status {};
    fstat(descriptor_, &status);
    return {status.st_size, modificationTime(status).tv_sec, modificationTime(status).tv_nsec};
  }

  std::shared_ptr<const MappedFile> mapping_;
  OpenFile stream_;
  int descriptor_;
  Ints stamp_;
  mutable std::atomic<bool> hasWaited_ = false;
};

namespace {

/// A tensor does not know where its memory comes from, and only a file's pages may be thrown away.
class OpenFiles {
 public:
  /// The file stays listed for as long as the result lives.
  std::shared_ptr<const MappedFile> add(std::shared_ptr<const MappedFile> mapping, OpenFile stream) {
    const auto file = std::make_shared<const StreamedFile>(std::move(mapping), std::move(stream));
    const std::scoped_lock lock(mutex_);
    std::erase_if(files_, [](const auto& other) { return other.expired(); });
    files_.push_back(file);
    return {file, &file->mapping()};
  }

  std::shared_ptr<const StreamedFile> holding(const Tensor& array) {
    if (std::ssize(array.bytes()) <= kLargestHeldBytes) return nullptr;
    const std::scoped_lock lock(mutex_);
    for (const auto& listed : files_) {
      if (auto file = listed.lock(); file && file->holds(array.bytes())) return file;
    }
    return nullptr;
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<const StreamedFile>> files_;
};

OpenFiles& openFiles() {
  static OpenFiles files;
  return files;
}

/// Not /tmp, which is often memory itself.
std::string temporaryFolder() {
  const char* chosen = std::getenv("TMPDIR");
  return chosen != nullptr && *chosen != '\0' ? chosen : "/var/tmp";
}

OpenFile namelessFile() {
  std::string path = temporaryFolder() + "/onnxfit-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0) return {nullptr, std::fclose};
  unlink(path.c_str());
  return {fdopen(descriptor, "w+"), std::fclose};
}

}  // namespace

std::shared_ptr<const MappedFile> openForStreaming(const std::string& path) {
  std::shared_ptr<const MappedFile> mapping = MappedFile::open(path);
  OpenFile stream(std::fopen(path.c_str(), "re"), std::fclose);
  if (!stream) reject("{}: cannot open it: {}", path, lastError());
  return openFiles().add(std::move(mapping), std::move(stream));
}

bool isStreamed(const Tensor& array) { return openFiles().holding(array) != nullptr; }

int64_t temporarySpace() {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(temporaryFolder(), error);
  return error || access(temporaryFolder().c_str(), W_OK) != 0 ? 0 : static_cast<int64_t>(space.available);
}

Tensor makeStreamed(const TensorType& type, const std::function<Tensor(int64_t, int64_t)>& elements) {
  constexpr int64_t kPartElements = 1 << 17;
  OpenFile stream = namelessFile();
  if (!stream) return elements(0, type.size()).reshaped(type.shape);
  for (int64_t first = 0; first < type.size(); first += kPartElements) {
    const Tensor part = elements(first, std::min(kPartElements, type.size() - first));
    if (std::fwrite(part.data(), part.bytes().size(), 1, stream.get()) != 1 || std::fflush(stream.get()) != 0) {
      reject("cannot write a copy of it as {} to {}: {}. Save the array as {}, or set TMPDIR to a folder with room.",
             nameOf(type.dtype), temporaryFolder(), lastError(), nameOf(type.dtype));
    }
  }
  void* address = mmap(nullptr, type.bytes(), PROT_READ, MAP_PRIVATE, fileno(stream.get()), 0);
  if (address == MAP_FAILED) fail("cannot map a temporary file into memory: {}", lastError());
  const Bytes bytes(static_cast<const std::byte*>(address), type.bytes());
  return {type, bytes.data(), openFiles().add(std::make_shared<MappedFile>(bytes), std::move(stream))};
}

Sweep::Sweep(const Tensor& array)
    : file_(openFiles().holding(array)), bytes_(array.bytes()), width_(byteSize(array.dtype())) {}

Sweep::~Sweep() {
  if (file_) release(std::ssize(bytes_));
}

void Sweep::release(int64_t end) {
  file_->release(bytes_.subspan(released_, end - released_));
  released_ = end;
}

uint64_t sweptChecksum(const Tensor& array, uint64_t seed) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(), XXH3_freeState);
  if (XXH3_64bits_reset_withSeed(state.get(), seed) != XXH_OK) fail("out of memory for a checksum");
  const int64_t size = std::ssize(array.bytes());
  Sweep sweep(array);
  for (int64_t at = 0; at < size; at += Sweep::kStrideBytes) {
    sweep.reach(at / byteSize(array.dtype()));
    XXH3_64bits_update(state.get(), array.data() + at, std::min(Sweep::kStrideBytes, size - at));
  }
  return XXH3_64bits_digest(state.get());
}

ElementReader::ElementReader(const Tensor& array)
    : file_(openFiles().holding(array)), bytes_(array.bytes()), width_(byteSize(array.dtype())) {
  if (file_) file_->requireUnchanged();
}

void ElementReader::copy(int64_t first, int64_t count, std::byte* to) const {
  const Bytes part = bytes_.subspan(first * width_, count * width_);
  if (file_) return file_->copy(part, to);
  copyBytes(part, to);
}

bool ElementReader::wantsPrefetch() const { return file_ && file_->hasWaited(); }

void ElementReader::prefetch(int64_t first, int64_t count) const {
  // A length of zero would stand for the rest of the file.
  if (file_ && count > 0) file_->prefetch(bytes_.subspan(first * width_, count * width_));
}

}  // namespace onnxfit
