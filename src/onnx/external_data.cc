#include "onnx/external_data.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/error.h"
#include "base/limits.h"

namespace onnxfit::onnx {
namespace {

namespace fs = std::filesystem;

size_t byteCount(const Metadata& entries, const std::string& key, size_t fallback) {
  if (!entries.contains(key)) return fallback;
  const std::string& text = entries.at(key);
  size_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    reject("its {} \"{}\" is not a size. The file is damaged: export it again.", key, text);
  }
  return value;
}

/// With every link followed.
fs::path realPath(const fs::path& path) {
  std::error_code error;
  fs::path real = fs::canonical(path, error);
  if (error) reject("{}: cannot open it: {}. Keep a model's data files beside it.", path.string(), error.message());
  return real;
}

bool isInside(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

/// The folder that a link points into, even if it finds another link there. Empty if `path` is no link.
fs::path linkedFolder(const fs::path& path) {
  std::error_code error;
  const fs::path target = fs::read_symlink(path, error);
  return error ? fs::path() : realPath((path.parent_path() / target).parent_path() / ".");
}

/// In a Hugging Face cache, a model and its data are links into their repository's folder of blobs. A blob may be a
/// link in turn, into the store that all repositories of the cache share.
bool isBlobOfSameRepository(const fs::path& data, const fs::path& model) {
  const fs::path blobs = linkedFolder(model);
  if (blobs.filename() != "blobs" || linkedFolder(data) != blobs) return false;
  const fs::path real = realPath(data);
  const fs::path store = blobs.parent_path().parent_path() / "blobs";
  std::error_code error;
  return isInside(real, blobs) || (isInside(real, store) && fs::exists(store / ".huggingface-shared-blobs", error));
}

}  // namespace

fs::path ExternalData::resolve(const std::string& location) const {
  if (model_.files[0].first.empty()) reject("it has external data, so it must be opened by its path");
  const fs::path relative = location;
  if (location.empty() || location.find('\0') != std::string::npos || relative.is_absolute() ||
      std::ranges::count(relative, "..") > 0) {
    reject("its data file \"{}\" is not inside the model's folder. Save the model again with its data beside it.",
           relative.c_str());
  }
  const fs::path folder = fs::path(model_.path).parent_path();
  fs::path real = realPath(folder / relative);
  if (!isInside(real, realPath(folder / ".")) && !isInside(real, realPath(model_.path).parent_path()) &&
      !isBlobOfSameRepository(folder / relative, model_.path)) {
    reject("its data file \"{}\" leads out of the model's folder, by a link to {}. If you trust that file, copy it in.",
           location, real.string());
  }
  return real;
}

std::shared_ptr<const MappedFile> ExternalData::open(const std::string& location) {
  const fs::path path = resolve(location);
  std::shared_ptr<const MappedFile>& file = files_[path];
  if (file) return file;
  file = model_.files.emplace_back(path, MappedFile::open(path)).second;
  fileBytes_ += std::ssize(file->bytes());
  return file;
}

Tensor ExternalData::tensor(const TensorType& type, const Metadata& entries) {
  const size_t offset = byteCount(entries, "offset", 0);
  const size_t length = byteCount(entries, "length", type.bytes());
  if (std::cmp_not_equal(length, type.bytes())) {
    reject("its length {} does not fit its type {}. The file is damaged: export it again.", length, toString(type));
  }
  if (length == 0) return Tensor(type);
  const std::string location = entries.contains("location") ? entries.at("location") : "";
  const std::shared_ptr<const MappedFile> file = open(location);
  const Bytes bytes = file->bytes();
  if (offset > bytes.size() || length > bytes.size() - offset) {
    reject("its data file \"{}\" is cut short. Copy or download it again.", location);
  }
  tensorBytes_ += type.bytes();
  if (tensorBytes_ > kMostExternalReuse * fileBytes_) {
    reject("the external tensors add up to more than {} times their files. Export the model with shared weights once.",
           kMostExternalReuse);
  }
  return {type, bytes.data() + offset, file};
}

}  // namespace onnxfit::onnx
