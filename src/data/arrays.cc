#include "data/arrays.h"

#include <cmath>

#include "base/error.h"
#include "base/file.h"
#include "data/npz.h"
#include "data/safetensors.h"
#include "data/streaming.h"
#include "data/unpadded.h"

namespace onnxfit {
namespace {

/// A double would round the largest integers.
long double exactly(const Tensor& array, int64_t i) {
  if (isFloat(array.dtype())) return array.real(i);
  if (array.dtype() == DType::U64) return static_cast<uint64_t>(array.integer(i));
  return array.integer(i);
}

std::string describeValue(const Tensor& array, int64_t i) {
  return isFloat(array.dtype()) ? fmt::format("{}", array.real(i)) : fmt::format("{:.0f}", exactly(array, i));
}

}  // namespace

ArrayFile ArrayFile::read(const std::string& path) {
  const auto file = openForStreaming(path);
  const std::string_view start = asText(file->bytes()).substr(0, 9);
  ArrayFile arrays{.path = path};
  within(path, [&] {
    if (start.size() == 9 && start[8] == '{' && start[7] == '\0') return readSafetensors(file, arrays);
    if (start.starts_with("PK")) return readNpz(file, arrays);
    reject(
        "this is not an .npz or .safetensors file. Save named arrays with numpy.savez. For tables, text and images, "
        "use the `onnxfit` of the Python package: pip install 'onnxfit[all]'");
  });
  restorePadding(arrays);
  return arrays;
}

const Tensor& ArrayFile::get(const std::string& name, const std::string& purpose) const {
  if (unreadable.contains(name)) reject("{}: array \"{}\": {}", path, name, unreadable.at(name));
  if (!arrays.contains(name)) {
    reject("{}: there is no array \"{}\" for {}. The file has {}.", path, name, purpose, quotedList(keysOf(arrays)));
  }
  return arrays.at(name);
}

const Tensor& ArrayFile::getCodes(const std::string& name, const std::string& purpose) const {
  const auto found = arrays.find(name);
  if (found != arrays.end() && found->second.dtype() == DType::U64) return found->second;
  if (!contains(name)) return get(name, purpose);
  reject("{}: the model takes strings there. Save it with NumPy's dtype str, in up to 8 MiB, or use `onnxfit prepare`.",
         describeArray(path, name));
}

std::string describeArray(const std::string& path, const std::string& name) {
  return fmt::format("{}: array \"{}\"", path, name);
}

std::string describePosition(const Tensor& array, int64_t position) {
  return fmt::format("example {}",
                     position / elementCount(array.shape(), std::min<int64_t>(array.rank(), 1), array.rank()));
}

Tensor convertLosslessly(const Tensor& array, DType dtype) {
  if (array.dtype() == dtype) return array;
  const bool mayRound = isFloat(array.dtype()) && isFloat(dtype);
  Sweep sweep(array);
  const auto convertPart = [&](int64_t first, int64_t count) {
    sweep.reach(first);
    const Tensor part({array.dtype(), {count}}, array.data() + first * byteSize(array.dtype()), nullptr);
    Tensor converted = part.converted(dtype);
    for (int64_t i = 0; i < count; ++i) {
      const bool isKept = mayRound ? std::isinf(part.real(i)) == std::isinf(converted.real(i))
                                   : exactly(part, i) == exactly(converted, i);
      if (isKept) continue;
      reject("{}: the {} value {} cannot be used as {}. Save the array as {}.", describePosition(array, first + i),
             nameOf(array.dtype()), describeValue(part, i), nameOf(dtype), nameOf(dtype));
    }
    return converted;
  };
  if (isStreamed(array)) return makeStreamed({dtype, array.shape()}, convertPart);
  return convertPart(0, array.size()).reshaped(array.shape());
}

}  // namespace onnxfit
