#include "backends/cpu/simd/loops.h"

#include <cmath>
#include <type_traits>
#include <utility>

#include "backends/cpu/simd/targets.h"
#include "base/random.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/loops.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxfit::cpu::HWY_NAMESPACE {
namespace {

constexpr float kGeluCubic = 0.044715F;
constexpr float kBellHeight = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;

/// (1 + tanh(u)) / 2 = sigmoid(2u)
HWY_INLINE Vector tanhGate(Vector x) {
  return sigmoid(hn::Mul(x, polynomial(hn::Mul(x, x), 4 * kBellHeight, 4 * kBellHeight * kGeluCubic)));
}

template <bool kTanhForm>
HWY_INLINE Vector geluDerivative(Vector x) {
  if constexpr (kTanhForm) {
    const Vector gate = tanhGate(x);
    const Vector inner = polynomial(hn::Mul(x, x), 4 * kBellHeight, 12 * kBellHeight * kGeluCubic);
    return hn::MulAdd(hn::Mul(hn::Mul(x, gate), hn::Sub(splat(1), gate)), inner, gate);
  } else {
    const Vector height = bell(x);
    return hn::MulAdd(hn::Mul(x, splat(kBellHeight)), height, normalCdf(x, height));
  }
}

template <Op kOp>
HWY_INLINE Vector sinOrCos(Vector x) {
  // Highway's argument reduction loses relative accuracy for large angles.
  if (hn::AllTrue(kFloats, hn::Lt(hn::Abs(x), splat(8192)))) {
    return kOp == Op::Sin ? hn::Sin(kFloats, x) : hn::Cos(kFloats, x);
  }
  std::array<float, kLanes> lanes{};
  hn::StoreU(x, kFloats, lanes.data());
  for (float& lane : lanes) lane = kOp == Op::Sin ? std::sin(lane) : std::cos(lane);
  return hn::LoadU(kFloats, lanes.data());
}

template <Op kOp, bool kTanhForm>
HWY_INLINE Vector applyToVectors(Vector a, [[maybe_unused]] Vector b) {
  if constexpr (kOp == Op::Neg) return hn::Neg(a);
  if constexpr (kOp == Op::Abs) return hn::Abs(a);
  if constexpr (kOp == Op::Exp) return exp(a);
  if constexpr (kOp == Op::Log) return log(a);
  if constexpr (kOp == Op::Log1p) return log1p(a);
  if constexpr (kOp == Op::Sqrt) return hn::Sqrt(a);
  if constexpr (kOp == Op::Tanh) return tanh(a);
  if constexpr (kOp == Op::Sigmoid) return sigmoid(a);
  if constexpr (kOp == Op::Erf) return erf(a);
  if constexpr (kOp == Op::Sin || kOp == Op::Cos) return sinOrCos<kOp>(a);
  if constexpr (kOp == Op::Floor) return hn::Floor(a);
  if constexpr (kOp == Op::Round) return hn::Round(a);
  if constexpr (kOp == Op::Add) return hn::Add(a, b);
  if constexpr (kOp == Op::Sub) return hn::Sub(a, b);
  if constexpr (kOp == Op::Mul) return hn::Mul(a, b);
  if constexpr (kOp == Op::Div) return hn::Div(a, b);
  if constexpr (kOp == Op::Max) return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
  if constexpr (kOp == Op::Min) return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b);
  if constexpr (kOp == Op::Gelu) return hn::Mul(a, kTanhForm ? tanhGate(a) : normalCdf(a, bell(a)));
  if constexpr (kOp == Op::GeluGrad) return hn::Mul(b, geluDerivative<kTanhForm>(a));
}

template <Op kOp, bool kTanhForm = false, int kScalarOperand = -1>
void vectorLoop(void* result, const void* a, const void* b, const void* /*c*/, int64_t count) {
  const Vector scalar = splat(kScalarOperand < 0 ? 0 : *static_cast<const float*>(kScalarOperand == 0 ? a : b));
  const auto apply = [&](auto part) HWY_ATTR __attribute__((always_inline)) {
    const Vector left = kScalarOperand == 0 ? scalar : part.load(static_cast<const float*>(a));
    const Vector right = kScalarOperand == 1 ? scalar : part.load(static_cast<const float*>(b));
    part.store(applyToVectors<kOp, kTanhForm>(left, right), static_cast<float*>(result));
  };
  // Beside one cheap instruction, the loop's own counting would be a third of the work.
  constexpr int64_t kUnrolled = kOp >= Op::Add && kOp <= Op::Min ? 4 : 1;
  int64_t at = 0;
  for (; at + kUnrolled * kLanes <= count; at += kUnrolled * kLanes) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kUnrolled; ++i) apply(WholeVector{at + i * kLanes});
  }
  for (; at < count; at += kLanes) apply(PartialVector{at, std::min(kLanes, count - at)});
}

template <Op kOp, class T>
HWY_INLINE auto applyToScalars(T a, [[maybe_unused]] T b) {
  if constexpr (kOp == Op::Equal) {
    return static_cast<uint8_t>(a == b);
  } else if constexpr (kOp == Op::Less) {
    return static_cast<uint8_t>(a < b);
  } else if constexpr (kOp == Op::LessEqual) {
    return static_cast<uint8_t>(a <= b);
  } else if constexpr (std::is_floating_point_v<T>) {
    if constexpr (kOp == Op::Pow) return std::pow(a, b);
    if constexpr (kOp == Op::Rem) return std::fmod(a, b);
    if constexpr (kOp == Op::StochasticRound) return roundStochastically(a, b);
  } else {
    using Bits = std::make_unsigned_t<T>;  // Overflow wraps.
    const T negated = static_cast<T>(Bits{0} - static_cast<Bits>(a));
    if constexpr (kOp == Op::Neg) return negated;
    if constexpr (kOp == Op::Abs) return a < 0 ? negated : a;
    if constexpr (kOp == Op::Add) return static_cast<T>(static_cast<Bits>(a) + static_cast<Bits>(b));
    if constexpr (kOp == Op::Sub) return static_cast<T>(static_cast<Bits>(a) - static_cast<Bits>(b));
    if constexpr (kOp == Op::Mul) return static_cast<T>(static_cast<Bits>(a) * static_cast<Bits>(b));
    if constexpr (kOp == Op::Div) return b == 0 ? T{0} : b == -1 ? negated : a / b;
    if constexpr (kOp == Op::Rem) return b == 0 || b == -1 ? T{0} : a % b;
    if constexpr (kOp == Op::Max) return a < b ? b : a;
    if constexpr (kOp == Op::Min) return a < b ? a : b;
    if constexpr (kOp == Op::And) return static_cast<T>(a & b);
    if constexpr (kOp == Op::Or) return static_cast<T>(a | b);
    if constexpr (kOp == Op::Xor) return static_cast<T>(a ^ b);
  }
}

// The loops below mix element widths or are rarely hot, and are left to the compiler to vectorise.

/// The compiler takes a whole vector of bytes at a time, and would leave the rest to scalar code that branches on the
/// data. So where computing an element twice does no harm, the last block overlaps the one before it.
template <bool kMayRepeat, class Body>
HWY_INLINE void forEachElement(int64_t count, const Body& body) {
  constexpr int64_t kBlock = kLanes * sizeof(float);
  if (kMayRepeat && count >= kBlock) {
    for (int64_t at = 0; at < count; at += kBlock) {
      const int64_t first = std::min(at, count - kBlock);
#pragma omp simd
      for (int64_t i = 0; i < kBlock; ++i) body(first + i);
    }
    return;
  }
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) body(i);
}

template <Op kOp, class T>
void scalarLoop(void* result, const void* a, const void* b, const void* /*c*/, int64_t count) {
  using Result = decltype(applyToScalars<kOp, T>(0, 0));
  // A result of another width cannot lie over an operand.
  forEachElement<sizeof(Result) != sizeof(T)>(count, [=](int64_t i) HWY_ATTR {
    static_cast<Result*>(result)[i] = applyToScalars<kOp, T>(static_cast<const T*>(a)[i], static_cast<const T*>(b)[i]);
  });
}

template <class T>
void selectLoop(void* result, const void* a, const void* b, const void* c, int64_t count) {
  // Selecting an element twice is harmless, as long as the result cannot have overwritten the condition.
  forEachElement<(sizeof(T) > 1)>(count, [=](int64_t i) HWY_ATTR {
    const T ifTrue = static_cast<const T*>(b)[i];
    const T ifFalse = static_cast<const T*>(c)[i];
    static_cast<T*>(result)[i] = static_cast<const uint8_t*>(a)[i] != 0 ? ifTrue : ifFalse;
  });
}

/// Vectorised by hand: every update's guard selects floats, and the compiler widens the conditions slowly.
void selectFloats(void* result, const void* a, const void* b, const void* c, int64_t count) {
  constexpr hn::RebindToSigned<Floats> kWords;
  const auto* conditions = static_cast<const uint8_t*>(a);
  const auto* ifTrue = static_cast<const float*>(b);
  const auto* ifFalse = static_cast<const float*>(c);
  auto* chosen = static_cast<float*>(result);
  int64_t at = 0;
#pragma GCC unroll 4
  for (; at + kLanes <= count; at += kLanes) {
    const auto words = hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<uint8_t, Floats>(), conditions + at));
    const auto isFalse = hn::RebindMask(kFloats, hn::Eq(words, hn::Zero(kWords)));
    const Vector left = hn::LoadU(kFloats, ifTrue + at);
    hn::StoreU(hn::IfThenElse(isFalse, hn::LoadU(kFloats, ifFalse + at), left), kFloats, chosen + at);
  }
  for (; at < count; ++at) chosen[at] = conditions[at] != 0 ? ifTrue[at] : ifFalse[at];
}

template <class From, class To>
HWY_INLINE To convert(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    // As the oracle does: saturate, and then wrap to the narrow types.
    using Wide = std::conditional_t<std::is_same_v<To, int32_t>, int32_t, int64_t>;
    using Limits = std::numeric_limits<Wide>;
    if (std::isnan(value)) return 0;
    if (value >= static_cast<From>(Limits::max())) return static_cast<To>(Limits::max());
    return static_cast<To>(value <= static_cast<From>(Limits::min()) ? Limits::min() : static_cast<Wide>(value));
  }
  return static_cast<To>(value);
}

template <class From, class To>
void castLoop(void* result, const void* a, const void* /*b*/, const void* /*c*/, int64_t count) {
  using Stored = std::conditional_t<std::is_same_v<To, bool>, uint8_t, To>;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    static_cast<Stored*>(result)[i] = convert<From, To>(static_cast<const From*>(a)[i]);
}

using Words = hn::RebindToSigned<Floats>;
using HalfWords = hn::Rebind<uint16_t, Floats>;

/// bfloat16 is the upper half of a float32.
HWY_INLINE void widenVector(float* wide, const uint16_t* narrow) {
  const auto bits = hn::PromoteTo(Words(), hn::LoadU(HalfWords(), narrow));
  hn::StoreU(hn::BitCast(kFloats, hn::ShiftLeft<16>(bits)), kFloats, wide);
}

/// Integer arithmetic, because Highway's own conversion knows no infinities on some processors.
HWY_INLINE void widenHalfVector(float* wide, const uint16_t* narrow) {
  const auto word = [](int32_t value) HWY_ATTR { return hn::Set(Words(), value); };
  const auto bits = hn::PromoteTo(Words(), hn::LoadU(HalfWords(), narrow));
  const auto size = hn::And(bits, word(0x7fff));
  const auto bias = hn::IfThenElse(hn::Gt(size, word(0x7bff)), word(224 << 23), word(112 << 23));
  const auto tiny = hn::BitCast(Words(), hn::Mul(hn::ConvertTo(kFloats, size), splat(0x1p-24F)));
  const auto magnitude = hn::IfThenElse(hn::Lt(size, word(0x400)), tiny, hn::Add(hn::ShiftLeft<13>(size), bias));
  hn::StoreU(hn::BitCast(kFloats, hn::Or(magnitude, hn::ShiftLeft<16>(hn::Xor(bits, size)))), kFloats, wide);
}

/// To the nearest, and ties to even. Highway's own conversion truncates.
HWY_INLINE void roundVector(uint16_t* narrow, const float* wide) {
  constexpr hn::RebindToUnsigned<Floats> kBits;
  const Vector given = hn::LoadU(kFloats, wide);
  // Rounding could carry a NaN's bits over into an infinity, or into the sign.
  const auto bits =
      hn::BitCast(kBits, hn::IfThenElse(hn::IsNaN(given), splat(std::numeric_limits<float>::quiet_NaN()), given));
  const auto isOdd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kBits, 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, isOdd), hn::Set(kBits, 0x7fff)));
  hn::StoreU(hn::DemoteTo(HalfWords(), hn::BitCast(Words(), rounded)), HalfWords(), narrow);
}

template <class From, class To, void (*kConvert)(To*, const From*)>
void sixteenBitLoop(void* result, const void* a, const void* /*b*/, const void* /*c*/, int64_t count) {
  auto* to = static_cast<To*>(result);
  const auto* from = static_cast<const From*>(a);
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) kConvert(to + at, from + at);
  if (at == count) return;
  std::array<From, kLanes> given{};
  std::array<To, kLanes> converted{};
  std::copy_n(from + at, count - at, given.data());
  kConvert(converted.data(), given.data());
  std::copy_n(converted.data(), count - at, to + at);
}

template <class From>
Loop findCast(DType to) {
  switch (to) {
    case DType::Bool: return castLoop<From, bool>;
    case DType::I8: return castLoop<From, int8_t>;
    case DType::U8: return castLoop<From, uint8_t>;
    case DType::I32: return castLoop<From, int32_t>;
    case DType::I64: return castLoop<From, int64_t>;
    case DType::BF16: return std::is_same_v<From, float> ? sixteenBitLoop<float, uint16_t, roundVector> : Loop();
    case DType::F32: return castLoop<From, float>;
    default: return nullptr;
  }
}

template <class T, Op... kOps>
Loop findScalarLoop(Op op) {
  Loop loop = nullptr;
  ((loop = op == kOps ? scalarLoop<kOps, T> : loop), ...);
  return loop;
}

template <int kScalarOperand, Op... kOps>
Loop findVectorLoop(Op op) {
  Loop loop = nullptr;
  ((loop = op == kOps ? vectorLoop<kOps, false, kScalarOperand> : loop), ...);
  return loop;
}

Loop findFloatLoop(const LoopKey& key) {
  using enum Op;
  if (key.scalarOperand == 0) return findVectorLoop<0, Add, Sub, Mul, Div, Max, Min>(key.op);
  if (key.scalarOperand == 1) return findVectorLoop<1, Add, Sub, Mul, Div, Max, Min>(key.op);
  if (key.tanhForm) return key.op == Gelu ? vectorLoop<Gelu, true> : vectorLoop<GeluGrad, true>;
  const Loop loop = findVectorLoop<-1, Neg, Abs, Exp, Log, Log1p, Sqrt, Tanh, Sigmoid, Erf, Sin, Cos, Floor, Round, Add,
                                   Sub, Mul, Div, Max, Min, Gelu, GeluGrad>(key.op);
  return loop != nullptr ? loop : findScalarLoop<float, Equal, Less, LessEqual, Pow, Rem, StochasticRound>(key.op);
}

template <class T>
Loop findIntegerLoop(Op op) {
  using enum Op;
  return findScalarLoop<T, Neg, Abs, Add, Sub, Mul, Div, Rem, Max, Min, And, Or, Xor, Equal, Less, LessEqual>(op);
}

}  // namespace

Loop findLoopHere(const LoopKey& key) {
  if (key.scalarOperand >= 0) return key.operand == DType::F32 ? findFloatLoop(key) : nullptr;
  const bool isCast = key.op == Op::Cast;
  const bool isSelect = key.op == Op::Select;
  switch (key.operand) {
    case DType::F32: return isCast ? findCast<float>(key.result) : isSelect ? selectFloats : findFloatLoop(key);
    case DType::I64:
      return isCast ? findCast<int64_t>(key.result) : isSelect ? selectLoop<int64_t> : findIntegerLoop<int64_t>(key.op);
    case DType::I32:
      return isCast ? findCast<int32_t>(key.result) : isSelect ? selectLoop<int32_t> : findIntegerLoop<int32_t>(key.op);
    case DType::BF16:
      if (isSelect) return selectLoop<uint16_t>;
      return isCast && key.result == DType::F32 ? sixteenBitLoop<uint16_t, float, widenVector> : Loop();
    case DType::F16:
      return isCast && key.result == DType::F32 ? sixteenBitLoop<uint16_t, float, widenHalfVector> : Loop();
    case DType::I8: return isCast ? findCast<int8_t>(key.result) : nullptr;
    case DType::U8:
    case DType::Bool:
      if (isCast || isSelect) return isCast ? findCast<uint8_t>(key.result) : selectLoop<uint8_t>;
      return findScalarLoop<uint8_t, Op::And, Op::Or, Op::Xor, Op::Equal>(key.op);
    default: return nullptr;
  }
}

// A tile is summed in float, where it is short enough to lose little, and tiles are summed in double.
void accumulate(double* sums, int64_t rowStride, int64_t columnStride, const float* tile, int64_t rows,
                int64_t columns) {
  if (rowStride == 0 && columnStride == 0) columns *= std::exchange(rows, 1);
  if (columnStride == 0 && columns <= 4) {
    for (int64_t row = 0; row < rows; ++row, tile += columns) {
      sums[row * rowStride] +=
          (tile[0] + (columns > 1 ? tile[1] : 0)) + (columns > 2 ? tile[2] + (columns > 3 ? tile[3] : 0) : 0);
    }
    return;
  }
  if (columnStride == 0) {
    // Narrow vectors would otherwise add more terms into each lane, and lose more.
    constexpr int64_t kLongestRun = 16 * kLanes;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t first = 0; first < columns; first += kLongestRun) {
        const float* run = tile + row * columns + first;
        Vector total = splat(0);
        forEachVector(std::min(kLongestRun, columns - first),
                      [&](auto part) HWY_ATTR { total = hn::Add(total, part.load(run)); });
        sums[row * rowStride] += sumOf(total);
      }
    }
    return;
  }
  if (rows == 1 && columnStride == 1) {
#pragma omp simd
    for (int64_t column = 0; column < columns; ++column) sums[column] += tile[column];
    return;
  }
  const int64_t rowsAtOnce = rowStride == 0 ? rows : 1;
  for (int64_t first = 0; first < rows; first += rowsAtOnce) {
    forEachVector(columns, [&](auto part) HWY_ATTR {
      Vector total = splat(0);
      for (int64_t row = first; row < first + rowsAtOnce; ++row)
        total = hn::Add(total, part.load(tile + row * columns));
      std::array<float, kLanes> lanes;
      hn::StoreU(total, kFloats, lanes.data());
      double* place = sums + first * rowStride + part.at * columnStride;
      if (columnStride == 1 && part.at + kLanes <= columns) {
#pragma omp simd
        for (int64_t lane = 0; lane < kLanes; ++lane) place[lane] += lanes[lane];
      } else {
        for (int64_t lane = 0; lane < std::min(kLanes, columns - part.at); ++lane)
          place[lane * columnStride] += lanes[lane];
      }
    });
  }
}

Accumulate findAccumulateHere() { return accumulate; }

}  // namespace onnxfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxfit::cpu {

HWY_EXPORT(findLoopHere);
HWY_EXPORT(findAccumulateHere);

Loop findLoop(const LoopKey& key) { return HWY_DYNAMIC_DISPATCH(findLoopHere)(key); }
Accumulate findAccumulate() { return HWY_DYNAMIC_DISPATCH(findAccumulateHere)(); }

}  // namespace onnxfit::cpu
#endif
