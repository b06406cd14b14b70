#include "data/npz.h"

#include <zip.h>

#include <deque>

#include "base/error.h"
#include "data/npy.h"

namespace onnxfit {
namespace {

constexpr std::string_view kSuffix = ".npy";

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;
using Source = std::unique_ptr<zip_source_t, decltype(&zip_source_free)>;

[[noreturn]] void rejectDamage() { reject("the archive is cut short or damaged. Save it again with numpy.savez."); }

/// An archive on a source that we keep our own hold of.
Archive openArchive(const Source& source, int flags) {
  Archive archive(source ? zip_open_from_source(source.get(), flags, nullptr) : nullptr, zip_discard);
  if (archive) zip_source_keep(source.get());
  return archive;
}

Tensor readEntry(zip_t* archive, const zip_stat_t& entry, size_t archiveBytes) {
  constexpr uint64_t kBestDeflateRatio = 1100;
  if (entry.comp_size > archiveBytes || entry.size / kBestDeflateRatio > entry.comp_size) rejectDamage();
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(archive, entry.index, 0), zip_fclose);
  if (!file) rejectDamage();
  Tensor bytes({DType::U8, {static_cast<int64_t>(entry.size)}});
  for (int64_t done = 0; done < bytes.size();) {
    const int64_t count = zip_fread(file.get(), bytes.data() + done, std::min<int64_t>(bytes.size() - done, 1 << 30));
    if (count <= 0) rejectDamage();
    done += count;
  }
  // Only a read at the end makes libzip compare the checksum.
  char beyond = 0;
  if (zip_fread(file.get(), &beyond, 1) != 0) rejectDamage();
  return bytes;
}

}  // namespace

void readNpz(const MappedFile& file, ArrayFile& arrays) {
  const Source source(zip_source_buffer_create(file.bytes().data(), file.bytes().size(), 0, nullptr), zip_source_free);
  const Archive archive = openArchive(source, ZIP_RDONLY);
  if (!archive) rejectDamage();
  for (int64_t index = 0; index < zip_get_num_entries(archive.get(), 0); ++index) {
    zip_stat_t entry;
    if (zip_stat_index(archive.get(), index, 0, &entry) != 0) rejectDamage();
    std::string name = entry.name;
    if (!name.ends_with(kSuffix)) continue;
    name.resize(name.size() - kSuffix.size());
    const auto parsed = within(fmt::format("array \"{}\"", name),
                               [&] { return parseNpy(readEntry(archive.get(), entry, file.bytes().size())); });
    if (const auto* array = std::get_if<Tensor>(&parsed)) {
      arrays.arrays[name] = *array;
    } else {
      arrays.unreadable[name] = std::get<UnsupportedArray>(parsed).reason;
    }
    file.releasePages();
  }
}

void writeNpz(const std::string& path, const NamedTensors& arrays) {
  const auto check = [&](bool succeeded) {
    if (!succeeded) fail("cannot assemble {}: out of memory", path);
  };
  const Source memory(zip_source_buffer_create(nullptr, 0, 0, nullptr), zip_source_free);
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
