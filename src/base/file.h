#pragma once

#include <memory>
#include <string>

#include "base/tensor.h"

namespace onnxfit {

/// A whole file, mapped read-only.
class MappedFile {
 public:
  static std::shared_ptr<const MappedFile> open(const std::string& path);

  /// A copy that behaves like a file: its pages keep their contents when they are released.
  static std::shared_ptr<const MappedFile> copyOf(Bytes bytes);
  explicit MappedFile(Bytes bytes) : bytes_(bytes) {}
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  Bytes bytes() const { return bytes_; }
  bool maps(Bytes part) const {
    return part.data() >= bytes_.data() && part.data() + part.size() <= bytes_.data() + bytes_.size();
  }
  /// Gives back the memory of the pages read so far. They come back from the file if read again.
  void releasePages() const;

 private:
  Bytes bytes_;
};

/// A file that appears under its name only once it is whole. Until `commit`, an existing file is untouched.
class AtomicFile {
 public:
  /// It gets the permissions of the file that it replaces, or else those of the file `like`, if there is one.
  explicit AtomicFile(std::string path, const std::string& like = "");
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(Bytes bytes);
  /// Writes at `offset`, without moving the position at which `write` continues.
  void writeAt(int64_t offset, Bytes bytes);
  void commit();

 private:
  std::string path_;
  std::string partialPath_;
  int descriptor_;
};

/// Makes the names in a folder survive a power cut. Syncing a file keeps only its contents.
void syncFolder(const std::string& path);

/// Rejects a path at which an AtomicFile could not be made. Leaves nothing behind.
void checkWritable(const std::string& path);

/// Rejects an output path that leads to the same file as any of `others`. Empty paths match nothing.
void refuseOverwrite(const std::string& output, const std::vector<std::string>& others);

inline Bytes asBytes(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view asText(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

}  // namespace onnxfit
