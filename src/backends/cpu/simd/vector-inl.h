// Float vectors, loops over arrays of any length, and math that is right for every input. Highway's own math
// functions are valid only within a range. Denormal results may be flushed to zero.
#if defined(ONNXFIT_SIMD_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXFIT_SIMD_VECTOR_INL_H
#undef ONNXFIT_SIMD_VECTOR_INL_H
#else
#define ONNXFIT_SIMD_VECTOR_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>

HWY_BEFORE_NAMESPACE();
namespace onnxfit::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE float sumOf(Vector v) { return hn::GetLane(hn::SumOfLanes(kFloats, v)); }
HWY_INLINE float maxOf(Vector v) { return hn::GetLane(hn::MaxOfLanes(kFloats, v)); }

/// Access to a whole vector of an array.
struct WholeVector {
  int64_t at;

  HWY_INLINE Vector load(const float* array) const { return hn::LoadU(kFloats, array + at); }
  HWY_INLINE void store(Vector v, float* array) const { hn::StoreU(v, kFloats, array + at); }
  HWY_INLINE Vector orElse(Vector v, float /*filler*/) const { return v; }
};

/// Access to the last few elements of an array. Loads give zeros beyond them. Highway does not count on
/// AVX2's masked moves to spare the memory beyond, but compilers and oneDNN do, and a copy is much slower.
struct PartialVector {
  int64_t at;
  int64_t count;

  HWY_INLINE Vector load(const float* array) const {
#if HWY_MEM_OPS_MIGHT_FAULT && HWY_TARGET != HWY_AVX2
    std::array<float, kLanes> lanes{};
    std::copy_n(array + at, count, lanes.data());
    return hn::LoadU(kFloats, lanes.data());
#else
    return hn::MaskedLoad(hn::FirstN(kFloats, count), kFloats, array + at);
#endif
  }

  HWY_INLINE void store(Vector v, float* array) const {
#if HWY_MEM_OPS_MIGHT_FAULT && HWY_TARGET != HWY_AVX2
    std::array<float, kLanes> lanes{};
    hn::StoreU(v, kFloats, lanes.data());
    std::copy_n(lanes.data(), count, array + at);
#else
    hn::BlendedStore(v, hn::FirstN(kFloats, count), kFloats, array + at);
#endif
  }

  /// `v`, with `filler` in the lanes beyond the array.
  HWY_INLINE Vector orElse(Vector v, float filler) const {
    return hn::IfThenElse(hn::FirstN(kFloats, count), v, splat(filler));
  }
};

template <class Body>
HWY_INLINE void forEachVector(int64_t count, const Body& body) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) body(WholeVector{at});
  if (at < count) body(PartialVector{at, count - at});
}

/// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
HWY_INLINE Vector polynomial(Vector x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(c0));
  }
}

/// e^x for x up to 88.7, and for NaN.
HWY_INLINE Vector expBounded(Vector x) {
  // Adding this rounds x / ln 2 to an integer n, and leaves the exponent field of 2^(n - 1) in the lowest bits.
  // The polynomial, a fit of 2 e^r, makes up the factor of two that lets n reach 128.
  constexpr float kShifter = 0x1.8p23F + 126;
  const Vector shifted = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), splat(kShifter));
  const Vector n = hn::Sub(shifted, splat(kShifter));
  const Vector r = hn::NegMulAdd(n, splat(-2.12194440e-4F), hn::NegMulAdd(n, splat(0.693359375F), x));
  const Vector power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), shifted)));
  const Vector fit =
      polynomial(r, 2.0F, 2.0F, 0.999999772F, 0.333330367F, 0.0833390691F, 0.0167378544F, 0.00275027777F);
  return hn::IfThenZeroElse(hn::Lt(x, splat(-86.9F)), hn::Mul(fit, power));
}

HWY_INLINE Vector exp(Vector x) { return hn::IfThenElse(hn::Gt(x, splat(88.7228F)), splat(kInfinity), expBounded(x)); }

HWY_INLINE Vector log(Vector x) {
  const Vector zero = splat(0);
  Vector special = hn::IfThenElse(hn::Lt(x, zero), splat(std::numeric_limits<float>::quiet_NaN()), x);
  special = hn::IfThenElse(hn::Eq(x, zero), splat(-kInfinity), special);
  return hn::IfThenElse(hn::And(hn::Gt(x, zero), hn::Lt(x, splat(kInfinity))), hn::Log(kFloats, x), special);
}

/// The quotient undoes the rounding of 1 + x.
HWY_INLINE Vector log1p(Vector x) {
  const Vector rounded = hn::Add(x, splat(1));
  const Vector corrected = hn::Mul(log(rounded), hn::Div(x, hn::Sub(rounded, splat(1))));
  return hn::IfThenElse(hn::Or(hn::Eq(rounded, splat(1)), hn::Eq(x, splat(kInfinity))), x, corrected);
}

HWY_INLINE Vector sigmoid(Vector x) {
  const Vector small = expBounded(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), small, splat(1)), hn::Add(small, splat(1)));
}

/// Near zero, where 1 - e^-2x cancels, this is the Taylor series.
HWY_INLINE Vector tanh(Vector x) {
  const Vector small = expBounded(hn::Mul(hn::Abs(x), splat(-2)));
  const Vector far = hn::CopySign(hn::Div(hn::Sub(splat(1), small), hn::Add(splat(1), small)), x);
  const Vector series =
      polynomial(hn::Mul(x, x), 1.0F, -1.0F / 3, 2.0F / 15, -17.0F / 315, 62.0F / 2835, -1382.0F / 155925);
  return hn::IfThenElse(hn::Lt(hn::Abs(x), splat(0.35F)), hn::Mul(x, series), far);
}

/// e^(-x^2 / 2)
HWY_INLINE Vector bell(Vector x) { return expBounded(hn::Mul(hn::Mul(x, splat(-0.5F)), x)); }

/// The normal distribution's mass beyond |x|, from a minimax fit whose own error is 5e-9.
HWY_INLINE Vector normalTail(Vector x, Vector bellOfX) {
  const Vector t = hn::Div(splat(1), hn::MulAdd(hn::Abs(x), splat(0.275F), splat(1)));
  const Vector fit =
      polynomial(t, 0.117809264F, 0.042111421F, 0.333932422F, -0.330993543F, 0.451998787F, -0.114858346F);
  return hn::Mul(hn::Mul(t, bellOfX), fit);
}

HWY_INLINE Vector normalCdf(Vector x, Vector bellOfX) {
  const Vector tail = normalTail(x, bellOfX);
  return hn::IfThenElse(hn::Lt(x, splat(0)), tail, hn::Sub(splat(1), tail));
}

HWY_INLINE Vector erf(Vector x) {
  const Vector scaled = hn::Mul(x, splat(std::numbers::sqrt2_v<float>));
  const Vector far = hn::CopySign(hn::NegMulAdd(splat(2), normalTail(scaled, bell(scaled)), splat(1)), x);
  const Vector series = polynomial(hn::Mul(x, x), 1.0F, -1.0F / 3, 1.0F / 10, -1.0F / 42, 1.0F / 216, -1.0F / 1320);
  const Vector near = hn::Mul(hn::Mul(x, splat(2 * std::numbers::inv_sqrtpi_v<float>)), series);
  return hn::IfThenElse(hn::Lt(hn::Abs(x), splat(0.5F)), near, far);
}

}  // namespace onnxfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
