#pragma once

#include <bit>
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

/// Op::StochasticRound. The chance comes from the key and from the digits that stay, so it needs no position, and is
/// the same in any layout and on any number of ranks.
constexpr float roundStochastically(float x, float key) {
  const auto bits = std::bit_cast<uint32_t>(x);
  uint32_t noise = (bits >> 16) * 0x9e3779b1U + std::bit_cast<uint32_t>(key);
  noise = (noise ^ (noise >> 15)) * 0x85ebca6bU;
  noise = (noise ^ (noise >> 13)) * 0xc2b2ae35U;
  // Neither the largest numbers nor NaN may carry into the exponent or the sign.
  const bool isVast = (bits & 0x7fffffffU) >= 0x7f7f0000U;
  return isVast ? x : std::bit_cast<float>((bits + (noise >> 16)) & 0xffff0000U);
}

/// What a run's seed is forked for.
enum RandomPurpose : uint64_t { kRandomSteps, kRandomShuffle, kRandomHead };

}  // namespace onnxfit
