// The register tile of matrix multiplication, for any arithmetic on 32-bit words.
//
// A `Unit` has the tile's kRows and kVectors, and `add`, which multiplies two vectors of words into a vector of sums.
// It may also have a faster `addTwo`. With kScaled, the sums are integers, to be multiplied by a scale for each row and
// each column.
#if defined(ONNXFIT_SIMD_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXFIT_SIMD_TILE_INL_H
#undef ONNXFIT_SIMD_TILE_INL_H
#else
#define ONNXFIT_SIMD_TILE_INL_H
#endif

#include "backends/cpu/simd/tiles.h"
#include "backends/cpu/simd/vector-inl.h"

#undef ONNXFIT_UNROLLED
#define ONNXFIT_UNROLLED _Pragma("GCC unroll 8")

HWY_BEFORE_NAMESPACE();
namespace onnxfit::cpu::HWY_NAMESPACE {

const TileRoutines* tileRoutinesHere();

/// The floats to prefetch in each step, which is about the rate at which one core can read memory.
constexpr int64_t kFetchedPerStep = kLanes >= 16 ? 8 : 4;

/// A strip's factors as words. With scales, a line's comes just before its first word.
struct Words {
  Matrix a;
  int64_t rows;
  const float* panel;
  int64_t firstStep;  ///< In the panel.
  int64_t steps;
};

// Where two threads share a core, every instruction that is not a multiply-add costs time. So one of a's strides is
// known to be 1, which turns most of its addressing into constants.
template <class Unit, int kHeight, int kWidth, bool kContiguousRows>
HWY_NOINLINE void multiplyTile(const Words& words, const float* initial, float* c, int64_t cStride,
                               std::span<const Upcoming> upcoming) {
  constexpr int64_t kPanel = Unit::kVectors * kLanes;
  Vector sums[kHeight][kWidth];  // std::array would drop the vector attributes.
  std::array<const float*, kHeight> rows;
  ONNXFIT_UNROLLED for (int i = 0; i < kHeight; ++i) {
    // A short strip repeats its last row, so that one loop serves all.
    rows[i] = kContiguousRows ? words.a.at(std::min<int64_t>(i, words.rows - 1), 0) : words.a.data + i;
    ONNXFIT_UNROLLED for (int j = 0; j < kWidth; ++j) sums[i][j] = hn::Zero(kFloats);
  }

  const int64_t aStep = kContiguousRows ? 1 : words.a.columnStride;
  int64_t aOffset = 0;
  const float* b = words.panel + words.firstStep * kPanel;
  const auto addProducts = [&]() HWY_ATTR __attribute__((always_inline)) {
    Vector bRow[kWidth];
    ONNXFIT_UNROLLED for (int j = 0; j < kWidth; ++j) bRow[j] = hn::LoadU(kFloats, b + j * kLanes);
    ONNXFIT_UNROLLED for (int i = 0; i < kHeight; ++i) {
      const Vector element = splat(rows[i][aOffset]);
      if constexpr (kWidth == 2 && requires { Unit::addTwo; }) {
        Unit::addTwo(sums[i][0], sums[i][1], element, bRow[0], bRow[1]);
      } else {
        ONNXFIT_UNROLLED for (int j = 0; j < kWidth; ++j) sums[i][j] = Unit::add(sums[i][j], element, bRow[j]);
      }
    }
    aOffset += aStep;
    b += kPanel;
  };

  // Each loop has one step as its body and is unrolled late, which keeps GCC from moving sums between registers.
  const float* const end = b + words.steps * kPanel;
  for (const Upcoming& range : upcoming) {
    const float* next = range.start;
    const float* const stop = b + std::min((range.floats + kFetchedPerStep - 1) / kFetchedPerStep * kPanel, end - b);
#pragma GCC unroll 4
    while (b != stop) {
      __builtin_prefetch(next, 0, 2);
      addProducts();
      next += kFetchedPerStep;
    }
  }
#pragma GCC unroll 4
  while (b != end) addProducts();

  ONNXFIT_UNROLLED for (int i = 0; i < kHeight; ++i) {
    ONNXFIT_UNROLLED for (int j = 0; j < kWidth; ++j) {
      Vector sum = sums[i][j];
      if constexpr (Unit::kScaled) {
        sum = hn::Mul(hn::ConvertTo(kFloats, hn::BitCast(hn::RebindToSigned<Floats>(), sum)), splat(rows[i][-aStep]));
        sum = hn::Mul(sum, hn::LoadU(kFloats, words.panel + j * kLanes));
      }
      if (initial != nullptr) sum = hn::Add(sum, hn::LoadU(kFloats, initial + i * cStride + j * kLanes));
      hn::StoreU(sum, kFloats, c + i * cStride + j * kLanes);
    }
  }
}

template <class Unit, int kHeight, bool kContiguousRows>
void multiplyStrip(const Strip& strip, Words words, int64_t packedSteps) {
  constexpr int64_t kPanel = Unit::kVectors * kLanes;
  std::span<const Upcoming> upcoming = strip.upcoming;
  for (int64_t first = 0; first < strip.columns; first += kPanel) {
    const int64_t columns = std::min(kPanel, strip.columns - first);
    const auto tile = columns > 2 * kLanes ? multiplyTile<Unit, kHeight, Unit::kVectors, kContiguousRows>
                      : columns > kLanes   ? multiplyTile<Unit, kHeight, 2, kContiguousRows>
                                           : multiplyTile<Unit, kHeight, 1, kContiguousRows>;
    words.panel = strip.packedB + first * packedSteps;
    const float* initial = strip.initial != nullptr ? strip.initial + first : nullptr;
    // Each tile takes as many ranges as it has steps for.
    size_t taken = 0;
    for (int64_t budget = words.steps * kFetchedPerStep; taken < upcoming.size(); ++taken) {
      budget -= upcoming[taken].floats;
      if (budget < 0 && taken > 0) break;
    }
    const auto mine = upcoming.first(taken);
    upcoming = upcoming.subspan(mine.size());
    if (strip.rows == kHeight && columns % kLanes == 0) {
      tile(words, initial, strip.c + first, strip.cStride, mine);
      continue;
    }
    HWY_ALIGN std::array<float, kHeight * kPanel> edge;
    tile(words, nullptr, edge.data(), kPanel, mine);
    for (int64_t row = 0; row < strip.rows; ++row) {
      forEachVector(columns, [&](auto part) HWY_ATTR {
        const Vector before = initial != nullptr ? part.load(initial + row * strip.cStride) : splat(0);
        part.store(hn::Add(part.load(&edge[row * kPanel]), before), strip.c + row * strip.cStride + first);
      });
    }
  }
}

/// A short strip has a lower tile.
template <class Unit, bool kContiguousRows>
HWY_INLINE auto stripRoutine(int64_t rows) {
  constexpr int kMiddle = Unit::kRows == 6 ? 4 : Unit::kRows / 2;
  constexpr int kLow = kMiddle / 2;
  return rows == 1         ? multiplyStrip<Unit, 1, kContiguousRows>
         : rows <= kLow    ? multiplyStrip<Unit, kLow, kContiguousRows>
         : rows <= kMiddle ? multiplyStrip<Unit, kMiddle, kContiguousRows>
                           : multiplyStrip<Unit, Unit::kRows, kContiguousRows>;
}

}  // namespace onnxfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
