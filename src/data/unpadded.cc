#include "data/unpadded.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "data/streaming.h"

namespace onnxfit {
namespace {

constexpr const char* kNote = "unpadded";
constexpr int kVersion = 1;

Tensor padded(const Tensor& values, const Tensor& lengths, int64_t width, double fill) {
  if (values.rank() != 1 || lengths.rank() != 1 || !isInteger(lengths.dtype()))
    reject("its values and lengths must be vectors, and the lengths integers");
  Ints starts = {0};
  for (const int64_t length : lengths.integers()) {
    if (length < 0 || length > width)
      reject("example {}: its length is {}, outside 0 to {}", starts.size() - 1, length, width);
    starts.push_back(starts.back() + length);
  }
  if (starts.back() != values.size())
    reject("its lengths add up to {}, but it has {} values", starts.back(), values.size());

  const TensorType type{values.dtype(), {lengths.size(), width}};
  const int64_t size = byteSize(type.dtype);
  const Tensor filler = Tensor::scalar(type.dtype, fill);
  Sweep sweep(values);
  const auto elements = [&](int64_t first, int64_t count) {
    Tensor part = fill == 0 ? Tensor({type.dtype, {count}}) : filler.strided({count}, {0});
    for (int64_t row = first / width; row * width < first + count; ++row) {
      const int64_t begin = std::max(row * width, first);
      const int64_t end = std::min(row * width + starts[row + 1] - starts[row], first + count);
      sweep.reach(starts[row]);
      if (begin < end)
        std::copy_n(values.data() + (starts[row] + begin - row * width) * size, (end - begin) * size,
                    part.data() + (begin - first) * size);
    }
    return part;
  };
  if (type.bytes() <= kLargestHeldBytes) return elements(0, type.size()).reshaped(type.shape);
  if (type.bytes() <= temporarySpace()) return makeStreamed(type, elements);
  reject(
      "with its padding it takes {} MB, for which there is no room. Set TMPDIR to a folder that has it, or prepare the "
      "data with a smaller --max-length.",
      type.bytes() / 1'000'000);
}

}  // namespace

void restorePadding(ArrayFile& file) {
  if (!file.texts.contains(kNote) || file.texts.at(kNote).size() != 1) return;
  const nlohmann::json note = parseJson(file.texts.at(kNote)[0]);
  const auto require = [&](bool isSound) {
    if (!isSound) reject("{}: its \"{}\" entry is damaged. Prepare the data again.", file.path, kNote);
  };
  require(note.is_object() && note.contains("version") && note.contains("arrays") && note["arrays"].is_object());
  if (note["version"] != kVersion)
    reject("{}: its unpadded arrays have format {}, and this onnxfit reads {}. Upgrade onnxfit.", file.path,
           note["version"].dump(), kVersion);
  for (const auto& item : note["arrays"].items()) {
    const std::string& name = item.key();
    const nlohmann::json& entry = item.value();
    require(entry.is_object() && entry.contains("width") && entry["width"].is_number_integer() && entry["width"] > 0 &&
            entry.contains("fill") && entry["fill"].is_number());
    const Tensor values = file.get(name + ".values", "an unpadded array");
    const Tensor lengths = file.get(name + ".lengths", "an unpadded array");
    file.arrays[name] =
        within(describeArray(file.path, name), [&] { return padded(values, lengths, entry["width"], entry["fill"]); });
    for (const char* suffix : {".values", ".lengths"}) file.arrays.erase(name + suffix);
  }
}

}  // namespace onnxfit
