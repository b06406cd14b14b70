#include "data/safetensors.h"

#include <algorithm>
#include <cctype>
#include <cstring>

#include "base/error.h"
#include "base/json.h"
#include "base/limits.h"

namespace onnxfit {
namespace {

[[noreturn]] void rejectDamage() { reject("the safetensors file is cut short or damaged. Save it again."); }

/// The library alone would also convert fractions, and floats too large for any integer.
Ints integersIn(const nlohmann::json& list) {
  if (!std::ranges::all_of(list, &nlohmann::json::is_number_integer)) rejectDamage();
  return list.get<Ints>();
}

/// The header, and the elements that follow it.
std::pair<nlohmann::json, Bytes> split(const MappedFile& file) {
  uint64_t headerSize = 0;
  if (file.bytes().size() < sizeof(headerSize)) rejectDamage();
  std::memcpy(&headerSize, file.bytes().data(), sizeof(headerSize));
  const Bytes rest = file.bytes().subspan(sizeof(headerSize));
  if (headerSize > rest.size()) rejectDamage();
  if (headerSize > kLargestSafetensorsHeader) {
    reject("its header is larger than {} bytes. Save fewer arrays, or less metadata.", kLargestSafetensorsHeader);
  }
  nlohmann::json header = parseJson(asText(rest.first(headerSize)));
  if (!header.is_object()) rejectDamage();
  return {std::move(header), rest.subspan(headerSize)};
}

}  // namespace

std::string safetensorsNameOf(DType dtype) {
  std::string name(shortNameOf(dtype));
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::toupper(c)); });
  return name;
}

std::optional<DType> dtypeWithSafetensorsName(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return dtypeWithShortName(name);
}

void readSafetensors(const std::shared_ptr<const MappedFile>& file, ArrayFile& arrays) try {
  const auto [header, elements] = split(*file);
  int64_t unclaimed = std::ssize(elements);
  for (const auto& [name, entry] : header.items()) {
    if (name == kSafetensorsMetadata) {
      for (const auto& [key, value] : entry.items()) {
        if (value.is_string()) arrays.texts[key] = {value.get<std::string>()};
      }
      continue;
    }
    const auto dtypeName = entry.at("dtype").get<std::string>();
    const std::optional<DType> dtype = dtypeWithSafetensorsName(dtypeName);
    if (!dtype) {
      arrays.unreadable[name] = fmt::format("its dtype {} is not supported. Save it as F32.", dtypeName);
      continue;
    }
    const TensorType type{*dtype, integersIn(entry.at("shape"))};
    const Ints offsets = integersIn(entry.at("data_offsets"));
    if (offsets.size() != 2) rejectDamage();
    const int64_t begin = offsets[0];
    const int64_t end = offsets[1];
    if (begin < 0 || begin > end || end > std::ssize(elements) || end - begin != type.bytes()) rejectDamage();
    // Arrays that share their bytes could add up to any size.
    if ((unclaimed -= type.bytes()) < 0) rejectDamage();
    arrays.arrays[name] = Tensor(type, elements.data() + begin, file);
  }
} catch (const nlohmann::json::exception&) {
  rejectDamage();
}

std::map<std::string, std::string> readSafetensorsMetadata(const MappedFile& file) try {
  return split(file).first.value(std::string(kSafetensorsMetadata), std::map<std::string, std::string>());
} catch (const nlohmann::json::exception&) {
  rejectDamage();
}

SafetensorsWriter::SafetensorsWriter(std::string path, const std::map<std::string, TensorType>& types,
                                     const std::map<std::string, std::string>& metadata)
    : file_(std::move(path)) {
  auto header = nlohmann::json::object();
  if (!metadata.empty()) header[std::string(kSafetensorsMetadata)] = metadata;
  int64_t offset = 0;
  // The format allows no gaps, and PyTorch maps only aligned arrays, so the widest elements come first.
  for (const int64_t width : {8, 4, 2, 1}) {
    for (const auto& [name, type] : types) {
      if (byteSize(type.dtype) != width) continue;
      nlohmann::json& entry = header[name];
      entry["dtype"] = safetensorsNameOf(type.dtype);
      entry["shape"] = type.shape;
      entry["data_offsets"] = Ints{offset, offset + type.bytes()};
      unwritten_[name] = {offset, type.bytes()};
      offset += type.bytes();
    }
  }
  std::string text = header.dump();
  text.resize(roundUp(std::ssize(text), 8), ' ');
  const uint64_t textSize = text.size();
  file_.write(std::as_bytes(std::span(&textSize, 1)));
  file_.write(asBytes(text));
  headerBytes_ = static_cast<int64_t>(sizeof(textSize) + textSize);
}

void SafetensorsWriter::write(const std::string& name, Bytes elements) {
  const auto place = unwritten_.extract(name);
  if (place.empty() || place.mapped().bytes != std::ssize(elements)) {
    fail("the safetensors header has no place for {} bytes of \"{}\"", elements.size(), name);
  }
  file_.writeAt(headerBytes_ + place.mapped().offset, elements);
}

void SafetensorsWriter::commit() {
  if (!unwritten_.empty()) fail("the safetensors file still lacks {}", quotedList(keysOf(unwritten_)));
  file_.commit();
}

}  // namespace onnxfit
