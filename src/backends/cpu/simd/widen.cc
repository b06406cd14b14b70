#include "backends/cpu/simd/widen.h"

#include <cstring>

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/widen.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxfit::cpu::HWY_NAMESPACE {
namespace {

template <int kBits, bool kSigned>
HWY_INLINE float realAt(const LevelRun& run, int64_t index) {
  const int shift = static_cast<int>((run.codes != nullptr ? index + 1 : index) * kBits % 8);
  const int level = (std::to_integer<int>(run.bytes[index * kBits / 8]) >> shift) & ((1 << kBits) - 1);
  const float number = run.codes != nullptr
                           ? run.codes[level]
                           : static_cast<float>(kSigned && level >> (kBits - 1) ? level - (1 << kBits) : level);
  return (number - run.zeros[index * run.zeroStride]) * run.scales[index * run.scaleStride];
}

template <int kBits, bool kSigned>
HWY_INLINE Vector loadLevels(const std::byte* bytes) {
  constexpr hn::RebindToSigned<Floats> kWords;
  if constexpr (kBits == 8) {
    using Byte = std::conditional_t<kSigned, int8_t, uint8_t>;
    return hn::ConvertTo(
        kFloats, hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<Byte, Floats>(), reinterpret_cast<const Byte*>(bytes))));
  } else {
#if HWY_TARGET == HWY_SCALAR
    return splat(0);
#else
    // Each pair of lanes gets one byte, and each lane then one of its halves at the top, from where the sign spreads.
    constexpr hn::Repartition<uint64_t, Floats> kPairs;
    uint64_t word = 0;
    std::memcpy(&word, bytes, kLanes / 2);
    const auto own = hn::Set(kPairs, word) >> hn::ShiftLeft<3>(hn::Iota(kPairs, 0));
    const auto top = hn::Or(hn::And(hn::ShiftLeft<28>(own), hn::Set(kPairs, 0xf0000000)), hn::ShiftLeft<56>(own));
    if constexpr (kSigned) return hn::ConvertTo(kFloats, hn::ShiftRight<28>(hn::BitCast(kWords, top)));
    return hn::ConvertTo(kFloats,
                         hn::BitCast(kWords, hn::ShiftRight<28>(hn::BitCast(hn::RebindToUnsigned<Floats>(), top))));
#endif
  }
}

template <int kBits, bool kSigned>
HWY_INLINE void widenRow(float* to, const LevelRun& run, int64_t first, int64_t count) {
  const int64_t end = first + count;
  int64_t at = first;
  const auto isPlain = [](int64_t stride) { return stride == 0 || stride == 1; };
  if (kBits >= 4 && kLanes > 1 && run.codes == nullptr && isPlain(run.scaleStride) && isPlain(run.zeroStride)) {
    if (at * kBits % 8 != 0) *to++ = realAt<kBits, kSigned>(run, at++);
    for (; at + kLanes <= end; at += kLanes, to += kLanes) {
      const Vector zero = run.zeroStride == 0 ? splat(*run.zeros) : hn::LoadU(kFloats, run.zeros + at);
      const Vector scale = run.scaleStride == 0 ? splat(*run.scales) : hn::LoadU(kFloats, run.scales + at);
      hn::StoreU(hn::Mul(hn::Sub(loadLevels<kBits, kSigned>(run.bytes + at * kBits / 8), zero), scale), kFloats, to);
    }
  }
  for (; at < end; ++at) *to++ = realAt<kBits, kSigned>(run, at);
}

template <int kBits, bool kSigned>
void widenLevels(float* to, const LevelRun& given, int64_t first, int64_t count) {
  LevelRun run = given;  // A copy stays in registers, since no store can alias it.
  for (int64_t row = 0; row < run.rows; ++row, to += count) {
    widenRow<kBits, kSigned>(to, run, first, count);
    run.bytes += run.rowStrides[0];
    run.scales += run.rowStrides[1];
    run.zeros += run.rowStrides[2];
  }
}

}  // namespace

WidenLevels findWidenLevelsHere(int64_t bits, bool isSigned) {
  if (bits == 8) return isSigned ? widenLevels<8, true> : widenLevels<8, false>;
  if (bits == 4) return isSigned ? widenLevels<4, true> : widenLevels<4, false>;
  return isSigned ? widenLevels<2, true> : widenLevels<2, false>;
}

}  // namespace onnxfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxfit::cpu {

HWY_EXPORT(findWidenLevelsHere);

WidenLevels findWidenLevels(int64_t bits, bool isSigned) {
  return HWY_DYNAMIC_DISPATCH(findWidenLevelsHere)(bits, isSigned);
}

}  // namespace onnxfit::cpu
#endif
