#include "backends/cuda/kernel_cache.h"

#include <cstdlib>
#include <filesystem>

#include "backends/cuda/prelude.h"
#include "base/checksum.h"
#include "base/error.h"
#include "base/file.h"

namespace onnxfit::cuda {
namespace {

/// Empty if the user has no home.
std::filesystem::path cacheFolder() {
  const auto absolute = [](const char* variable) {
    const char* path = std::getenv(variable);
    return path != nullptr && path[0] == '/' ? path : nullptr;
  };
  // The number is the version of the files' format.
  constexpr const char* kOurs = "onnxfit/kernels-1";
  if (const char* caches = absolute("XDG_CACHE_HOME")) return std::filesystem::path(caches) / kOurs;
  if (const char* home = absolute("HOME")) return std::filesystem::path(home) / ".cache" / kOurs;
  return {};
}

/// The checksum line ahead of a cached binary. The driver is not told a binary's length, so must never see damage.
std::string sealOf(std::string_view binary, uint64_t key) {
  return fmt::format("{:016x}\n", checksum(asBytes(binary), key));
}

std::optional<std::string> readBinary(const std::filesystem::path& path, uint64_t key) try {
  const std::shared_ptr<const MappedFile> file = MappedFile::open(path);
  const std::string_view text = asText(file->bytes());
  const std::string_view binary = text.substr(text.find('\n') + 1);
  return text.starts_with(sealOf(binary, key)) ? std::optional<std::string>(binary) : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

void writeBinary(const std::filesystem::path& path, uint64_t key, const std::string& binary) try {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  AtomicFile file(path);
  file.write(asBytes(sealOf(binary, key) + binary));
  file.commit();
} catch (const Error&) {
  // Without a cache, the next process compiles again.
}

}  // namespace

const Function* KernelCache::request(const std::string& text) {
  const auto [entry, isNew] = functions_.try_emplace(text);
  if (isNew) missing_[text] = &entry->second;
  return &entry->second;
}

void KernelCache::compileNew() {
  if (missing_.empty()) return;
  std::string source(kPrelude);
  std::vector<std::string> names;
  for (const auto& [text, function] : missing_) {
    names.push_back(fmt::format("kernel_{:016x}", checksum(asBytes(text))));
    source += "\n" + std::string(text).replace(text.find('@'), 1, names.back());
  }
  const std::vector<Function> loaded = device_.load(binaryOf(source), names);
  auto next = loaded.begin();
  for (const auto& [text, function] : missing_) *function = *next++;
  missing_.clear();
}

std::string KernelCache::binaryOf(const std::string& source) {
  const std::filesystem::path folder = cacheFolder();
  if (folder.empty()) return device_.compile(source);
  const uint64_t key = checksum(asBytes(source), checksum(asBytes(device_.compilerIdentity())));
  const std::filesystem::path path = folder / fmt::format("{:016x}", key);
  if (std::optional<std::string> binary = readBinary(path, key)) return *std::move(binary);
  std::string binary = device_.compile(source);
  writeBinary(path, key, binary);
  return binary;
}

}  // namespace onnxfit::cuda
