#include "data/npz.h"

#include <zip.h>

#include <algorithm>
#include <deque>

#include "base/checksum.h"
#include "base/error.h"
#include "base/limits.h"
#include "data/npy.h"
#include "data/streaming.h"

namespace onnxfit {
namespace {

constexpr std::string_view kSuffix = ".npy";

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;
using ZipSource = std::unique_ptr<zip_source_t, decltype(&zip_source_free)>;

[[noreturn]] void rejectDamagedArchive() {
  reject("the archive is cut short or damaged. Save it again with numpy.savez.");
}

/// An archive on a source that we keep our own hold of.
Archive openArchive(const ZipSource& source, int flags) {
  Archive archive(source ? zip_open_from_source(source.get(), flags, nullptr) : nullptr, zip_discard);
  if (archive) zip_source_keep(source.get());
  return archive;
}

bool isArray(const zip_stat_t& entry) { return std::string_view(entry.name).ends_with(kSuffix); }

/// No entry is read beyond the size that it declares, so this bounds the work on all of them.
void checkUnpackedSize(const std::vector<zip_stat_t>& entries, int64_t archiveBytes) {
  uint64_t packedLeft = archiveBytes;
  uint64_t unpackedLeft = std::max(kFreelyUnpackedBytes, kMostUnpackedRatio * archiveBytes);
  for (const zip_stat_t& entry : entries) {
    if (!isArray(entry)) continue;
    if (entry.comp_size > packedLeft || (entry.comp_method == ZIP_CM_STORE && entry.size != entry.comp_size))
      rejectDamagedArchive();
    if (entry.size > unpackedLeft) {
      reject(
          "it would unpack to more than {} MiB and {} times its size. If you trust it, save its arrays with "
          "numpy.savez, not savez_compressed.",
          kFreelyUnpackedBytes >> 20, kMostUnpackedRatio);
    }
    packedLeft -= entry.comp_size;
    unpackedLeft -= entry.size;
  }
}

class EntryReader {
 public:
  explicit EntryReader(const std::shared_ptr<const MappedFile>& file)
      : whole_({DType::U8, {std::ssize(file->bytes())}}, file->bytes().data(), file),
        source_(zip_source_buffer_create(whole_.data(), whole_.size(), 0, nullptr), zip_source_free),
        archive_(openArchive(source_, ZIP_RDONLY)) {
    if (!archive_) rejectDamagedArchive();
  }

  std::vector<zip_stat_t> entries() const {
    std::vector<zip_stat_t> all(zip_get_num_entries(archive_.get(), 0));
    for (size_t index = 0; index < all.size(); ++index) {
      if (zip_stat_index(archive_.get(), index, 0, &all[index]) != 0) rejectDamagedArchive();
    }
    checkUnpackedSize(all, whole_.size());
    return all;
  }

  Tensor read(const zip_stat_t& entry) const {
    const TensorType type{DType::U8, {static_cast<int64_t>(entry.size)}};
    if (entry.comp_method == ZIP_CM_STORE && type.size() > kLargestHeldBytes) {
      if (const std::byte* start = locate(entry)) return {type, start, std::make_shared<Tensor>(whole_)};
    }
    Tensor bytes(type);
    unpack(entry, [&](int64_t at, Bytes part) { copyBytes(part, bytes.data() + at); });
    return bytes;
  }

 private:
  /// libzip does not say where a stored entry starts, but its source shows how far it has read. Null if the entry's
  /// bytes do not prove to be there.
  const std::byte* locate(const zip_stat_t& entry) const {
    int64_t start = -1;
    unpack(entry, [&](int64_t at, Bytes part) {
      if (at == 0) start = zip_source_tell(source_.get()) - std::ssize(part);
      const bool fits = start >= 0 && static_cast<int64_t>(entry.size) <= whole_.size() - start;
      if (!fits || asText(part) != asText(whole_.bytes().subspan(start + at, part.size()))) start = -1;
    });
    return start < 0 ? nullptr : whole_.data() + start;
  }

  /// Calls `take(offset, bytes)` for each part of the entry, in order.
  void unpack(const zip_stat_t& entry, const std::function<void(int64_t, Bytes)>& take) const {
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(archive_.get(), entry.index, 0),
                                                                  zip_fclose);
    if (!file) rejectDamagedArchive();
    Sweep sweep(whole_);
    std::vector<std::byte> buffer(1 << 16);
    for (int64_t done = 0, size = static_cast<int64_t>(entry.size); done < size;) {
      const int64_t count = zip_fread(file.get(), buffer.data(), std::min(size - done, std::ssize(buffer)));
      if (count <= 0) rejectDamagedArchive();
      take(done, std::span(buffer).first(count));
      sweep.reach(zip_source_tell(source_.get()));
      done += count;
    }
    // Only a read at the end makes libzip compare the checksum.
    if (zip_fread(file.get(), buffer.data(), 1) != 0) rejectDamagedArchive();
  }

  Tensor whole_;
  ZipSource source_;
  Archive archive_;
};

std::string adviceOnStreaming(const ArrayFile& file) {
  constexpr int64_t kNoticeableBytes = 100'000'000;
  std::vector<std::string> names;
  int64_t bytes = 0;
  for (const auto& [name, array] : file.arrays) {
    if (array.type().bytes() <= kLargestHeldBytes || isStreamed(array)) continue;
    names.push_back(name);
    bytes += array.type().bytes();
  }
  if (bytes < kNoticeableBytes) return "";
  return fmt::format(
      "{}: {} MB are held in memory, for {}. To stream arrays from the disk instead, save them with numpy.savez, not "
      "savez_compressed, in C order and the machine's byte order.",
      file.path, bytes / 1'000'000, quotedList(names));
}

}  // namespace

void readNpz(const std::shared_ptr<const MappedFile>& file, ArrayFile& arrays) {
  const EntryReader reader(file);
  for (const zip_stat_t& entry : reader.entries()) {
    if (!isArray(entry)) continue;
    std::string name = entry.name;
    name.resize(name.size() - kSuffix.size());
    auto parsed = within(fmt::format("array \"{}\"", name), [&] { return parseNpy(reader.read(entry)); });
    if (auto* other = std::get_if<UnsupportedArray>(&parsed)) {
      arrays.unreadable[name] = other->reason;
      if (!other->shape.empty() && elementCount(other->shape) == std::ssize(other->texts))
        arrays.arrays[name] = codesOfStrings(other->texts, other->shape);
      if (!other->texts.empty()) arrays.texts[name] = std::move(other->texts);
    } else {
      arrays.arrays[name] = std::get<Tensor>(parsed);
    }
    file->releasePages();
  }
  arrays.advice = adviceOnStreaming(arrays);
}

void writeNpz(const std::string& path, const NamedTensors& arrays) {
  const auto check = [&](bool succeeded) {
    if (!succeeded) fail("cannot assemble {}: out of memory", path);
  };
  const ZipSource memory(zip_source_buffer_create(nullptr, 0, 0, nullptr), zip_source_free);
  Archive archive = openArchive(memory, ZIP_TRUNCATE);
  check(archive != nullptr);
  std::deque<std::string> contents;  // libzip reads them when the archive closes.
  for (const auto& [name, original] : arrays) {
    const Tensor array = original.converted(original.dtype() == DType::BF16 ? DType::F32 : original.dtype());
    const std::string& content = contents.emplace_back(npyHeader(array.type()).append(asText(array.bytes())));
    zip_source_t* source = zip_source_buffer(archive.get(), content.data(), content.size(), 0);
    const int64_t index = zip_file_add(archive.get(), (name + std::string(kSuffix)).c_str(), source, 0);
    check(index >= 0 && zip_set_file_compression(archive.get(), index, ZIP_CM_STORE, 0) == 0);
  }
  check(zip_close(archive.release()) == 0 && zip_source_open(memory.get()) == 0);

  AtomicFile file(path);
  std::vector<std::byte> chunk(1 << 20);
  for (int64_t count = 0; (count = zip_source_read(memory.get(), chunk.data(), chunk.size())) != 0;) {
    check(count > 0);
    file.write(std::span(chunk).first(count));
  }
  file.commit();
}

}  // namespace onnxfit
