#include "data/ragged.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace onnxfit {
namespace {

/// Four sizes between one power of two and the next, which wastes a quarter at most.
int64_t capacityFor(int64_t length) {
  constexpr int64_t kSmallestStep = 64;
  const auto quarter = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(length)) / 4);
  return roundUp(std::max<int64_t>(length, 1), std::max(kSmallestStep, quarter));
}

}  // namespace

void RaggedGroup::check(const NamedTensors& arrays) const {
  const Tensor& starts = arrays.at(offsets);
  const int64_t length = arrays.at(*values.begin()).size();
  for (const std::string& name : values) {
    if (arrays.at(name).size() == length) continue;
    reject("arrays \"{}\" and \"{}\" share the offsets \"{}\", but have {} and {} elements", *values.begin(), name,
           offsets, length, arrays.at(name).size());
  }
  for (int64_t i = 0; i < starts.size(); ++i) {
    const int64_t lowest = i == examples(arrays) ? length : i > 0 ? starts.integer(i - 1) : 0;
    if (starts.integer(i) >= lowest && starts.integer(i) <= length) continue;
    reject("array \"{}\", example {}: offset {} is outside [{}, {}]. Offsets must rise through the elements of \"{}\".",
           offsets, i, starts.integer(i), lowest, length, *values.begin());
  }
}

NamedTensors RaggedGroup::batch(const NamedTensors& arrays, std::span<const int64_t> examples) const {
  const Tensor& starts = arrays.at(offsets);
  const int64_t length = arrays.at(*values.begin()).size();
  const auto lengthOf = [&](int64_t example) {
    return (example + 1 < starts.size() ? starts.integer(example + 1) : length) - starts.integer(example);
  };
  int64_t used = 0;
  for (int64_t example : examples) used += lengthOf(example);
  const int64_t capacity = capacityFor(used);
  Ints places = {capacity - used};
  for (int64_t example : examples) places.push_back(places.back() + lengthOf(example));

  NamedTensors batch;
  for (const std::string& name : values) {
    const Tensor& all = arrays.at(name);
    const int64_t width = byteSize(all.dtype());
    Tensor& part = batch[name] = Tensor({all.dtype(), {capacity}});
    for (size_t i = 0; i < examples.size(); ++i) {
      std::copy_n(all.data() + starts.integer(examples[i]) * width, lengthOf(examples[i]) * width,
                  part.data() + places[i] * width);
    }
  }
  if (!hasLastOffset) places.pop_back();
  batch[offsets] = Tensor::ofInts({starts.dtype(), {std::ssize(places)}}, places);
  return batch;
}

}  // namespace onnxfit
