// Products of int16 or bfloat16 factors, which x86 multiplies in pairs. A packed line is its scale, and then a word for
// each two steps of the depth. The instructions are written out, because Highway has no targets for them.
#include "backends/cpu/processor.h"
#include "backends/cpu/simd/targets.h"
#include "backends/cpu/simd/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/pair_tiles.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxfit::cpu::HWY_NAMESPACE {

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
namespace {

constexpr hn::RebindToSigned<Floats> kIntegers;
using Integers = hn::Vec<hn::RebindToSigned<Floats>>;
constexpr hn::Repartition<int16_t, Floats> kHalves;
constexpr bool kIsAvx512 = kLanes == 16;

/// With 16 registers, one must be left for the products that are not yet added.
template <bool kAreIntegers>
struct Pairs {
  static constexpr int kRows = kIsAvx512 ? 8 : 6;
  static constexpr int kVectors = kIsAvx512 ? 3 : 2;
  static constexpr bool kScaled = kAreIntegers;
};

struct MultiplyThenAdd : Pairs<true> {
  static HWY_INLINE Vector add(Vector sums, Vector a, Vector b) {
    Vector products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums.raw), "=&v"(products.raw) : "v"(a.raw), "v"(b.raw));
    return sums;
  }

  /// On Zen 3, two multiplications and then two additions run faster than one of each in turn.
  static HWY_INLINE void addTwo(Vector& left, Vector& right, Vector a, Vector leftB, Vector rightB) {
    Vector products;
    asm("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
        : "+v"(left.raw), "+v"(right.raw), "=&v"(products.raw), "+&v"(a.raw)
        : "v"(leftB.raw), "v"(rightB.raw));
  }
};

struct Vnni : Pairs<true> {
  static HWY_INLINE Vector add(Vector sums, Vector a, Vector b) {
#if HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums.raw) : "x"(a.raw), "x"(b.raw));
#else
    asm("vpdpwssd %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
#endif
    return sums;
  }
};

struct BFloat16Pairs : Pairs<false> {
  static HWY_INLINE Vector add(Vector sums, Vector a, Vector b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
    return sums;
  }
};

/// Of several lines at once, as `reference::roundedFactor` defines it.
HWY_INLINE Vector multipliersFor(Vector largest, Vector squares, int64_t depth) {
  using namespace int16;
  const auto isSound = hn::AndNot(hn::IsNaN(squares), hn::Lt(largest, splat(kInfinity)));
  largest = hn::Max(largest, splat(kLeastScaled));
  const auto isOrdinary = hn::And(hn::Ge(largest, splat(kLeastSquared)), hn::Le(largest, splat(kMostSquared)));
  const Vector bound = hn::Div(hn::IfThenElse(isOrdinary, splat(kLargestNorm), hn::Div(splat(kLargestNorm), largest)),
                               hn::Sqrt(hn::IfThenElse(isOrdinary, squares, splat(static_cast<float>(depth)))));
  const Vector mask = hn::BitCast(kFloats, hn::Set(kIntegers, static_cast<int32_t>(kMultiplierBits)));
  return hn::IfThenElse(isSound, hn::And(hn::Min(bound, hn::Div(splat(kLargestElement), largest)), mask),
                        splat(std::numeric_limits<float>::quiet_NaN()));
}

/// The rounded elements, each in the lower half of its word.
template <bool kScaled>
HWY_INLINE Integers rounded(Vector x, [[maybe_unused]] Vector multiplier) {
  if constexpr (kScaled) {
    // Adding this leaves the nearest integer in the lowest bits.
    return hn::BitCast(kIntegers, hn::MulAdd(x, multiplier, splat(0x1.8p23F)));
  } else {
    const Integers bits =
        hn::BitCast(kIntegers, hn::IfThenElse(hn::IsNaN(x), splat(std::numeric_limits<float>::quiet_NaN()), x));
    const Integers isOdd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kIntegers, 1));
    return hn::ShiftRight<16>(hn::Add(hn::Add(bits, isOdd), hn::Set(kIntegers, 0x7fff)));
  }
}

/// The words from one line that `packAlong` writes to the next. Its pairs start a cache line.
constexpr int64_t kLineWords = kDeepestBlock / 2 + 16;
constexpr int64_t kScaleWord = 15;

/// Calls `body(first element, left vector, right vector)` along a line, with zeros beyond its end.
template <class Body>
HWY_INLINE void forEachTwoVectors(const float* line, int64_t depth, const Body& body) {
  int64_t at = 0;
  for (; at + 2 * kLanes <= depth; at += 2 * kLanes)
    body(at, hn::LoadU(kFloats, line + at), hn::LoadU(kFloats, line + at + kLanes));
  if (at == depth) return;
  const PartialVector left{at, std::min(depth - at, kLanes)};
  body(at, left.load(line), PartialVector{at + left.count, depth - at - left.count}.load(line));
}

/// Packs up to kLanes contiguous rows, each by itself. Unless its caller has seen to that, it `kFetches` as many more.
template <bool kScaled, bool kFetches>
HWY_INLINE void packAlong(float* packed, Matrix from, int64_t lines, int64_t depth) {
  HWY_ALIGN std::array<float, kLanes> multipliers{};
  HWY_ALIGN std::array<float, kLanes> scales{};
  if constexpr (kScaled) {
    HWY_ALIGN std::array<float, kLanes> largest{};
    HWY_ALIGN std::array<float, kLanes> squares{};
    for (int64_t line = 0; line < lines; ++line) {
      Vector most = splat(0);
      Vector sum = splat(0);
      forEachTwoVectors(from.at(line, 0), depth, [&](int64_t /*at*/, Vector left, Vector right) HWY_ATTR {
        most = hn::Max(most, hn::Max(hn::Abs(left), hn::Abs(right)));
        sum = hn::Add(sum, hn::MulAdd(left, left, hn::Mul(right, right)));
      });
      largest[line] = maxOf(most);
      squares[line] = sumOf(sum);
    }
    const Vector all = multipliersFor(hn::Load(kFloats, largest.data()), hn::Load(kFloats, squares.data()), depth);
    hn::Store(all, kFloats, multipliers.data());
    hn::Store(hn::Div(splat(1), all), kFloats, scales.data());
  }
  for (int64_t line = 0; line < lines; ++line) {
    float* to = packed + line * kLineWords + kScaleWord;
    *to = scales[line];
    const Vector multiplier = splat(multipliers[line]);
    forEachTwoVectors(from.at(line, 0), depth, [&](int64_t at, Vector left, Vector right) HWY_ATTR {
      for (int64_t i = 0; kFetches && i < 2 * kLanes; i += 16) __builtin_prefetch(from.at(line + lines, at + i), 0, 2);
      hn::StoreU(hn::ConcatEven(kHalves, hn::BitCast(kHalves, rounded<kScaled>(right, multiplier)),
                                hn::BitCast(kHalves, rounded<kScaled>(left, multiplier))),
                 kHalves, reinterpret_cast<int16_t*>(to + 1) + at);
    });
  }
}

/// Columns are read twice, so only this many at a time, which stay in the L2 cache.
constexpr int64_t kColumnsAtOnce = 192;
/// Rows are taken this many at a time, so that memory is read in order and panels are written in whole cache lines.
constexpr int64_t kStepsAtOnce = 8;

/// Packs the columns of contiguous rows side by side, into panels.
template <bool kScaled, int64_t kPanel>
void packAcross(float* packed, Matrix from, int64_t depth, int64_t columns) {
  const int64_t panelWords = (1 + ceilDiv(depth, 2)) * kPanel;
  const auto topOf = [&](int64_t column) { return packed + column / kPanel * panelWords + column % kPanel; };
  HWY_ALIGN std::array<float, kColumnsAtOnce> multipliers{};
  if constexpr (kScaled) {
    HWY_ALIGN std::array<float, kColumnsAtOnce> largest{};
    HWY_ALIGN std::array<float, kColumnsAtOnce> squares{};
    for (int64_t start = 0; start < depth; start += kStepsAtOnce) {
      const int64_t stop = std::min(start + kStepsAtOnce, depth);
      forEachVector(columns, [&](auto part) HWY_ATTR {
        Vector most = hn::Load(kFloats, &largest[part.at]);
        Vector sum = hn::Load(kFloats, &squares[part.at]);
        for (int64_t k = start; k < stop; ++k) {
          __builtin_prefetch(from.at(k + 2 * kStepsAtOnce, part.at), 0, 2);
          const Vector x = part.load(from.at(k, 0));
          most = hn::Max(most, hn::Abs(x));
          sum = hn::MulAdd(x, x, sum);
        }
        hn::Store(most, kFloats, &largest[part.at]);
        hn::Store(sum, kFloats, &squares[part.at]);
      });
    }
    for (int64_t at = 0; at < columns; at += kLanes) {
      const Vector some = multipliersFor(hn::Load(kFloats, &largest[at]), hn::Load(kFloats, &squares[at]), depth);
      hn::Store(some, kFloats, &multipliers[at]);
      hn::StoreU(hn::Div(splat(1), some), kFloats, topOf(at));
    }
  }
  for (int64_t start = 0; start < depth; start += kStepsAtOnce) {
    const int64_t stop = std::min(start + kStepsAtOnce, depth);
    forEachVector(columns, [&](auto part) HWY_ATTR {
      const Vector multiplier = hn::Load(kFloats, &multipliers[part.at]);
      float* to = topOf(part.at) + (1 + start / 2) * kPanel;
      for (int64_t k = start; k < stop; k += 2, to += kPanel) {
        const Integers low = rounded<kScaled>(part.load(from.at(k, 0)), multiplier);
        const Integers high = rounded<kScaled>(k + 1 < stop ? part.load(from.at(k + 1, 0)) : splat(0), multiplier);
        const Integers pairs = hn::Or(hn::And(low, hn::Set(kIntegers, 0xffff)), hn::ShiftLeft<16>(high));
        hn::StoreU(hn::BitCast(kFloats, pairs), kFloats, to);
      }
    });
  }
}

template <bool kScaled, int64_t kPanel>
void packColumns(float* packed, Matrix b, int64_t depth, int64_t columns) {
  const int64_t words = 1 + ceilDiv(depth, 2);
  if (b.columnStride == 1) {
    for (int64_t first = 0; first < columns; first += kColumnsAtOnce)
      packAcross<kScaled, kPanel>(packed + first * words, b.from(0, first), depth,
                                  std::min(kColumnsAtOnce, columns - first));
    return;
  }
  const auto copyBlock = tileRoutinesHere()->copyBlock;
  HWY_ALIGN std::array<float, kLanes * kLineWords> lines;
  HWY_ALIGN std::array<float, kLanes * kDeepestBlock> gathered;
  for (int64_t first = 0; first < columns; first += kLanes) {
    const int64_t count = std::min(kLanes, columns - first);
    Matrix rows = b.from(0, first).transposed();
    if (b.rowStride != 1) {
      copyBlock(gathered.data(), kDeepestBlock, rows, count, depth);
      rows = {gathered.data(), kDeepestBlock, 1};
    }
    packAlong<kScaled, true>(lines.data(), rows, count, depth);
    std::fill(lines.begin() + count * kLineWords, lines.end(), 0.0F);
    copyBlock(packed + first / kPanel * kPanel * words + first % kPanel, kPanel, {&lines[kScaleWord], 1, kLineWords},
              words, kLanes);
  }
}

template <bool kScaled>
void packStrips(float* packed, Matrix a, int64_t rows, int64_t depth) {
  packColumns<kScaled, TileRoutines::kGroupRows>(packed, a.transposed(), depth, rows);
}

template <class Unit>
void multiplyPairs(const Strip& strip) {
  Words words = {strip.a.from(0, 1), strip.rows, nullptr, 1 + strip.firstStep / 2, ceilDiv(strip.depth, 2)};
  const int64_t packedSteps = 1 + ceilDiv(strip.packedDepth > 0 ? strip.packedDepth : strip.depth, 2);
  if (strip.a.columnStride != 1) return multiplyStrip<Unit, Unit::kRows, false>(strip, words, packedSteps);
  HWY_ALIGN std::array<float, Unit::kRows * kLineWords> lines;
  packAlong<Unit::kScaled, false>(lines.data(), strip.a, strip.rows, strip.depth);
  words.a = {&lines[kScaleWord + 1], kLineWords, 1};
  stripRoutine<Unit, true>(strip.rows)(strip, words, packedSteps);
}

template <class Unit>
const TileRoutines* routinesFor() {
  static const TileRoutines kRoutines = [] {
    TileRoutines routines = *tileRoutinesHere();
    routines.stripRows = Unit::kRows;
    routines.panelColumns = Unit::kVectors * kLanes;
    routines.multipliesPairs = true;
    routines.packPanels = packColumns<Unit::kScaled, Unit::kVectors * kLanes>;
    routines.packStrips = packStrips<Unit::kScaled>;
    routines.multiply = multiplyPairs<Unit>;
    return routines;
  }();
  return &kRoutines;
}

}  // namespace

const TileRoutines* pairRoutinesHere(Factors factors, const Processor& features) {
  if (factors == Factors::Int16) {
    const bool hasVnni = kIsAvx512 ? features.hasAvx512Vnni : features.hasAvxVnni;
    return hasVnni ? routinesFor<Vnni>() : routinesFor<MultiplyThenAdd>();
  }
#if HWY_TARGET != HWY_AVX2
  if (factors == Factors::BFloat16 && features.hasAvx512BFloat16) return routinesFor<BFloat16Pairs>();
#endif
  return nullptr;
}
#else
const TileRoutines* pairRoutinesHere(Factors /*factors*/, const Processor& /*features*/) { return nullptr; }
#endif

}  // namespace onnxfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxfit::cpu {

HWY_EXPORT(pairRoutinesHere);

const TileRoutines& tileRoutines(Factors factors, const Processor& features) {
  const TileRoutines* pairs = HWY_DYNAMIC_DISPATCH(pairRoutinesHere)(factors, features);
  return pairs != nullptr ? *pairs : tileRoutines();
}

}  // namespace onnxfit::cpu
#endif
