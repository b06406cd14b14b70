#include "data/padding.h"

#include <algorithm>
#include <bit>

#include "data/dataset.h"
#include "data/streaming.h"

namespace onnxfit {
namespace {

/// 8, 16, 24, 32, 48, 64, 96, 128...
int64_t bucketOf(int64_t length) {
  constexpr int64_t kFinestStep = 8;
  return roundUp(length, std::max<int64_t>(std::bit_floor<uint64_t>(length) / 2, kFinestStep));
}

bool hasDynamicLength(const onnx::ValueRecord& input) {
  return !input.shape || (input.shape->size() > 1 && !(*input.shape)[1].size);
}

/// The position after an example's last label that counts.
int64_t endOfLabels(const Tensor& labels, int64_t example) {
  const int64_t width = labels.shape()[1];
  int64_t end = width;
  while (end > 0 && labels.integer(example * width + end - 1) == kIgnoredLabel) --end;
  return end;
}

/// The number of ones that an example's mask starts with, if only zeros follow. Any other mask may leave a token
/// nothing to attend to. Its softmax then spreads over all positions, so they must all stay.
std::optional<int64_t> endOfMask(const Tensor& mask, int64_t example) {
  const int64_t width = mask.shape()[1];
  const auto endOfRun = [&](int64_t position, double value) {
    while (position < width && mask.real(example * width + position) == value) ++position;
    return position;
  };
  const int64_t end = endOfRun(0, 1);
  return end > 0 && endOfRun(end, 0) == width ? std::optional(end) : std::nullopt;
}

Tensor firstTokens(const Tensor& array, int64_t length) {
  return array.strided(replaced(array.shape(), 1, length), rowMajorStrides(array.shape()));
}

}  // namespace

Padding Padding::find(const Dataset& data, const std::vector<onnx::ValueRecord>& inputs, const Clues& clues) {
  const auto widthOf = [&](const std::string& name) -> int64_t {
    const bool hasRows = data.arrays().contains(name) && data.hasRowPerExample(name);
    return hasRows && data.arrays().at(name).rank() > 1 ? data.arrays().at(name).shape()[1] : 0;
  };
  const auto matrix = [&](const std::string& name, int64_t width) {
    return widthOf(name) == width && data.arrays().at(name).rank() == 2 ? &data.arrays().at(name) : nullptr;
  };
  const bool isMasked = data.arrays().contains(clues.mask);
  const int64_t width = widthOf(isMasked ? clues.mask : clues.labels);
  if (width == 0) return {};
  const Tensor* mask = matrix(clues.mask, width);
  const Tensor* labels = matrix(clues.labels, width);
  const bool masksLabels = isMasked && clues.masksLabels && widthOf(clues.labels) == width;
  if (masksLabels || (labels != nullptr && isFloat(labels->dtype()))) labels = nullptr;

  Padding padding{.paddedLength = width};
  for (const onnx::ValueRecord& input : inputs) {
    if (widthOf(input.name) != width) continue;
    if (hasDynamicLength(input)) padding.arrays.insert(input.name);
    if (input.name == clues.mask && !hasDynamicLength(input)) return {};
  }
  if (padding.arrays.empty() || (isMasked ? !mask : !labels)) return {};
  if (isMasked) padding.arrays.merge(std::set(padding.masks = {clues.mask}));
  if (labels != nullptr || masksLabels) padding.arrays.insert(padding.labels = clues.labels);

  Sweep overMask(mask != nullptr ? *mask : Tensor());
  Sweep overLabels(labels != nullptr ? *labels : Tensor());
  padding.lengths.reserve(data.size());
  for (int64_t example = 0; example < data.size(); ++example) {
    overMask.reach(example * width);
    overLabels.reach(example * width);
    const int64_t counted = labels != nullptr ? endOfLabels(*labels, example) : 0;
    const int64_t end = mask != nullptr ? endOfMask(*mask, example).value_or(width) : std::max<int64_t>(counted, 1);
    padding.lengths.push_back(counted <= end ? end : width);
  }
  return bucketOf(std::ranges::min(padding.lengths)) < width ? padding : Padding();
}

int64_t Padding::lengthFor(std::span<const int64_t> examples) const {
  if (isEmpty()) return paddedLength;
  int64_t longest = 1;
  for (const int64_t example : examples) longest = std::max(longest, lengths[example]);
  return std::min(bucketOf(longest), paddedLength);
}

Batch Padding::cut(Batch batch, int64_t length) const {
  if (length == paddedLength) return batch;
  for (const std::string& name : arrays) batch.arrays[name] = firstTokens(batch.arrays.at(name), length);
  batch.fetchWhole = [this, length, fetch = std::move(batch.fetchWhole)](const std::string& name) {
    return arrays.contains(name) ? firstTokens(fetch(name), length) : fetch(name);
  };
  return batch;
}

}  // namespace onnxfit
