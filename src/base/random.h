#pragma once

#include <cstdint>

namespace onnxfit {

/// SplitMix64's output function: a bijection in which every input bit affects every output bit.
constexpr uint64_t mixBits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// Random numbers addressed by position instead of drawn in turn, so that any split of the work, on any machine,
/// sees the same ones.
class RandomStream {
 public:
  constexpr explicit RandomStream(uint64_t seed) : key_(mixBits(seed)) {}

  /// An independent stream for each value of `label`.
  constexpr RandomStream fork(uint64_t label) const { return RandomStream(bits(label)); }
  constexpr uint64_t bits(uint64_t position) const { return mixBits(key_ + (position + 1) * 0x9e3779b97f4a7c15); }
  /// In [0, 1).
  constexpr float uniform(uint64_t position) const {
    return static_cast<float>(static_cast<int32_t>(bits(position) >> 40)) * 0x1p-24F;
  }

 private:
  uint64_t key_;
};

/// What a run's seed is forked for.
enum RandomPurpose : uint64_t { kRandomSteps, kRandomShuffle, kRandomHead };

}  // namespace onnxfit
