#include "data/order.h"

#include <algorithm>
#include <bit>

namespace onnxfit {
namespace {

constexpr int64_t kLongestTable = 1 << 18;

/// A Feistel network: a random permutation of the numbers with twice `halfBits` bits.
uint64_t permute(uint64_t number, int halfBits, const RandomStream& random) {
  constexpr uint64_t kRounds = 6;
  const uint64_t mask = (uint64_t{1} << halfBits) - 1;
  uint64_t left = number >> halfBits;
  uint64_t right = number & mask;
  for (uint64_t round = 0; round < kRounds; ++round) {
    left ^= random.bits(right * kRounds + round) & mask;
    std::swap(left, right);
  }
  return left << halfBits | right;
}

}  // namespace

ExampleOrder::ExampleOrder(int64_t examples, uint64_t seed, int64_t epoch) : examples_(examples) {
  const RandomStream& random = random_.emplace(RandomStream(seed).fork(kRandomShuffle).fork(epoch));
  if (examples > kLongestTable) return;
  // Fisher-Yates by hand, because std::shuffle differs between standard libraries.
  table_ = range(0, examples);
  for (int64_t i = examples - 1; i > 0; --i) std::swap(table_[i], table_[random.bits(i) % (i + 1)]);
}

int64_t ExampleOrder::exampleAt(int64_t place) const {
  if (!random_) return place;
  if (!table_.empty()) return table_[place];
  const auto count = static_cast<uint64_t>(examples_);
  const int halfBits = static_cast<int>(std::bit_width(count) + 1) / 2;
  // To follow a cycle until it is back among the examples permutes those alone.
  uint64_t example = permute(place, halfBits, *random_);
  while (example >= count) example = permute(example, halfBits, *random_);
  return static_cast<int64_t>(example);
}

Ints ExampleOrder::slice(int64_t first, int64_t count) const {
  Ints examples = range(first, std::min(first + count, examples_));
  for (int64_t& example : examples) example = exampleAt(example);
  return examples;
}

}  // namespace onnxfit
