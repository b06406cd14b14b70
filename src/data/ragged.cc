#include "data/ragged.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "data/streaming.h"

namespace onnxfit {
namespace {

/// Four sizes between one power of two and the next, which wastes a quarter at most.
int64_t capacityFor(int64_t length) {
  constexpr int64_t kSmallestStep = 64;
  const auto quarter = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(length)) / 4);
  return roundUp(std::max<int64_t>(length, 1), std::max(kSmallestStep, quarter));
}

struct Bag {
  int64_t first;
  int64_t count;
};

std::vector<Bag> bagsOf(const RaggedGroup& group, const NamedTensors& arrays, std::span<const int64_t> examples) {
  const Tensor& starts = arrays.at(group.offsets);
  const int64_t length = arrays.at(*group.values.begin()).size();
  const ElementReader reader(starts);
  Tensor bounds({starts.dtype(), {2}});
  std::vector<Bag> bags;
  for (const int64_t example : examples) {
    const bool hasEnd = example + 1 < starts.size();
    reader.copy(example, hasEnd ? 2 : 1, bounds.data());
    bags.push_back({bounds.integer(0), (hasEnd ? bounds.integer(1) : length) - bounds.integer(0)});
  }
  return bags;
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
  Sweep sweep(starts);
  for (int64_t i = 0; i < starts.size(); ++i) {
    sweep.reach(i - 1);
    const int64_t lowest = i == examples(arrays) ? length : i > 0 ? starts.integer(i - 1) : 0;
    if (starts.integer(i) >= lowest && starts.integer(i) <= length) continue;
    reject("array \"{}\", example {}: offset {} is outside [{}, {}]. Offsets must rise through the elements of \"{}\".",
           offsets, i, starts.integer(i), lowest, length, *values.begin());
  }
}

NamedTensors RaggedGroup::batch(const NamedTensors& arrays, std::span<const int64_t> examples) const {
  const std::vector<Bag> bags = bagsOf(*this, arrays, examples);
  int64_t used = 0;
  for (const Bag& bag : bags) used += bag.count;
  const int64_t capacity = capacityFor(used);
  Ints places = {capacity - used};
  for (const Bag& bag : bags) places.push_back(places.back() + bag.count);

  NamedTensors batch;
  for (const std::string& name : values) {
    const Tensor& all = arrays.at(name);
    const int64_t width = byteSize(all.dtype());
    const ElementReader reader(all);
    Tensor& part = batch[name] = Tensor({all.dtype(), {capacity}});
    for (size_t i = 0; i < bags.size(); ++i) reader.copy(bags[i].first, bags[i].count, part.data() + places[i] * width);
  }
  if (!hasLastOffset) places.pop_back();
  batch[offsets] = Tensor::ofInts({arrays.at(offsets).dtype(), {std::ssize(places)}}, places);
  return batch;
}

void RaggedGroup::prefetch(const NamedTensors& arrays, std::span<const int64_t> examples) const {
  const std::vector<Bag> bags = bagsOf(*this, arrays, examples);
  for (const std::string& name : values) {
    const ElementReader reader(arrays.at(name));
    for (const Bag& bag : bags) reader.prefetch(bag.first, bag.count);
  }
}

}  // namespace onnxfit
