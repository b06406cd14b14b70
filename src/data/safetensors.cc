#include "data/safetensors.h"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace onnxfit {
namespace {

[[noreturn]] void rejectDamage() { reject("the safetensors file is cut short or damaged. Save it again."); }

/// The format's names for dtypes are ours in capitals.
std::optional<DType> dtypeNamed(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return dtypeWithShortName(name);
}

}  // namespace

void readSafetensors(const std::shared_ptr<const MappedFile>& file, ArrayFile& arrays) try {
  uint64_t headerSize = 0;
  std::memcpy(&headerSize, file->bytes().data(), sizeof(headerSize));
  const Bytes rest = file->bytes().subspan(sizeof(headerSize));
  if (headerSize > rest.size()) rejectDamage();
  const Bytes elements = rest.subspan(headerSize);
  const auto header = nlohmann::json::parse(asText(rest.first(headerSize)));
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const auto dtypeName = entry.at("dtype").get<std::string>();
    const std::optional<DType> dtype = dtypeNamed(dtypeName);
    if (!dtype) {
      arrays.unreadable[name] = fmt::format("its dtype {} is not supported. Save it as F32.", dtypeName);
      continue;
    }
    const TensorType type{*dtype, entry.at("shape").get<Shape>()};
    const auto [begin, end] = entry.at("data_offsets").get<std::array<int64_t, 2>>();
    if (begin < 0 || begin > end || end > std::ssize(elements) || end - begin != type.bytes()) rejectDamage();
    arrays.arrays[name] = Tensor(type, elements.data() + begin, file);
  }
} catch (const nlohmann::json::exception&) {
  rejectDamage();
}

}  // namespace onnxfit
