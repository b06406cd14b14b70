#include "backends/cpu/simd/tiles.h"

#include <cstring>

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/tiles.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxfit::cpu::HWY_NAMESPACE {
namespace {

// The sums, one row of b and one element of a must all fit in registers: 32 with AVX-512 and on Arm, else 16.
constexpr int kRows = kLanes == 16 || HWY_ARCH_ARM_A64 ? TileRoutines::kMostStripRows : 4;
constexpr int kVectors = 3;
constexpr int64_t kPanel = kVectors * kLanes;
/// The floats to prefetch in each step, which is about the rate at which one core can read memory.
constexpr int64_t kFetchedPerStep = kLanes >= 16 ? 8 : 4;

#define ONNXFIT_UNROLLED _Pragma("GCC unroll 8")

// Where two threads share a core, every instruction that is not a multiply-add costs time. So one of a's strides is
// known to be 1, which turns most of its addressing into constants.
template <int kWidth, bool kContiguousRows>
HWY_NOINLINE void multiplyTile(const Strip& strip, const float* b, const float* initial, float* c, int64_t cStride,
                               std::span<const Upcoming> upcoming) {
  Vector sums[kRows][kWidth];  // std::array would drop the vector attributes.
  std::array<const float*, kRows> rows;
  ONNXFIT_UNROLLED for (int i = 0; i < kRows; ++i) {
    // A short strip repeats its last row, so that one loop serves all.
    rows[i] = kContiguousRows ? strip.a.at(std::min<int64_t>(i, strip.rows - 1), 0) : strip.a.data + i;
    ONNXFIT_UNROLLED for (int j = 0; j < kWidth; ++j) sums[i][j] = hn::Zero(kFloats);
  }

  const int64_t aStep = kContiguousRows ? 1 : strip.a.columnStride;
  int64_t aOffset = 0;
  const auto addProducts = [&]() HWY_ATTR __attribute__((always_inline)) {
    Vector bRow[kWidth];
    ONNXFIT_UNROLLED for (int j = 0; j < kWidth; ++j) bRow[j] = hn::LoadU(kFloats, b + j * kLanes);
    ONNXFIT_UNROLLED for (int i = 0; i < kRows; ++i) {
      const Vector element = splat(rows[i][aOffset]);
      ONNXFIT_UNROLLED for (int j = 0; j < kWidth; ++j) sums[i][j] = hn::MulAdd(element, bRow[j], sums[i][j]);
    }
    aOffset += aStep;
    b += kPanel;
  };

  // Each loop has one step as its body and is unrolled late, which keeps GCC from moving sums between registers.
  const float* const end = b + strip.depth * kPanel;
  for (const Upcoming& range : upcoming) {
    const float* next = range.start;
    const float* const stop = b + std::min((range.floats + kFetchedPerStep - 1) / kFetchedPerStep * kPanel, end - b);
#pragma GCC unroll 4
    for (; b != stop; next += kFetchedPerStep) {
      __builtin_prefetch(next, 0, 2);
      addProducts();
    }
  }
#pragma GCC unroll 4
  while (b != end) addProducts();

  ONNXFIT_UNROLLED for (auto& row : sums) {
    if (initial != nullptr) {
      ONNXFIT_UNROLLED for (int j = 0; j < kWidth; ++j) row[j] =
          hn::Add(row[j], hn::LoadU(kFloats, initial + j * kLanes));
      initial += cStride;
    }
    ONNXFIT_UNROLLED for (int j = 0; j < kWidth; ++j) hn::StoreU(row[j], kFloats, c + j * kLanes);
    c += cStride;
  }
}

template <bool kContiguousRows>
void multiplyStrip(const Strip& strip) {
  std::span<const Upcoming> upcoming = strip.upcoming;
  for (int64_t first = 0; first < strip.columns; first += kPanel) {
    const int64_t columns = std::min(kPanel, strip.columns - first);
    const auto tile = columns > 2 * kLanes ? multiplyTile<3, kContiguousRows>
                      : columns > kLanes   ? multiplyTile<2, kContiguousRows>
                                           : multiplyTile<1, kContiguousRows>;
    const float* b = strip.packedB + first * strip.depth;
    const float* initial = strip.initial != nullptr ? strip.initial + first : nullptr;
    // Each tile takes as many ranges as it has steps for.
    size_t taken = 0;
    for (int64_t budget = strip.depth * kFetchedPerStep; taken < upcoming.size(); ++taken) {
      budget -= upcoming[taken].floats;
      if (budget < 0 && taken > 0) break;
    }
    const auto mine = upcoming.first(taken);
    upcoming = upcoming.subspan(mine.size());
    if (strip.rows == kRows && columns % kLanes == 0) {
      tile(strip, b, initial, strip.c + first, strip.cStride, mine);
      continue;
    }
    HWY_ALIGN std::array<float, kRows * kPanel> edge;
    tile(strip, b, nullptr, edge.data(), kPanel, mine);
    for (int64_t row = 0; row < strip.rows; ++row) {
      forEachVector(columns, [&](auto part) HWY_ATTR {
        const Vector before = initial != nullptr ? part.load(initial + row * strip.cStride) : splat(0);
        part.store(hn::Add(part.load(&edge[row * kPanel]), before), strip.c + row * strip.cStride + first);
      });
    }
  }
}

void multiply(const Strip& strip) {
  strip.a.columnStride == 1 ? multiplyStrip<true>(strip) : multiplyStrip<false>(strip);
}

#if HWY_TARGET == HWY_SCALAR
constexpr int64_t kTransposeDepth = 1;

HWY_INLINE void transposeBlock(float* to, int64_t /*toStride*/, const float* from, int64_t /*stride*/) { *to = *from; }
#else
constexpr int64_t kTransposeDepth = 4;

/// Four floats from each of several places, `stride` apart, as one vector.
template <class Tag>
HWY_INLINE hn::Vec<Tag> loadQuads(Tag tag, const float* from, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, loadQuads(half, from + hn::MaxLanes(half) / 4 * stride, stride),
                       loadQuads(half, from, stride));
  }
}

/// Turns four elements from each of `kLanes` columns into four rows. The loads do the part of the
/// transposition that would cross 128-bit lanes, where shuffles are slow.
HWY_INLINE void transposeBlock(float* to, int64_t toStride, const float* from, int64_t stride) {
  const hn::Repartition<uint64_t, Floats> pairs;
  const Vector v0 = loadQuads(kFloats, from, 4 * stride);
  const Vector v1 = loadQuads(kFloats, from + stride, 4 * stride);
  const Vector v2 = loadQuads(kFloats, from + 2 * stride, 4 * stride);
  const Vector v3 = loadQuads(kFloats, from + 3 * stride, 4 * stride);
  const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(kFloats, v0, v1));
  const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(kFloats, v2, v3));
  const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(kFloats, v0, v1));
  const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(kFloats, v2, v3));
  hn::StoreU(hn::BitCast(kFloats, hn::InterleaveLower(pairs, low01, low23)), kFloats, to);
  hn::StoreU(hn::BitCast(kFloats, hn::InterleaveUpper(pairs, low01, low23)), kFloats, to + toStride);
  hn::StoreU(hn::BitCast(kFloats, hn::InterleaveLower(pairs, high01, high23)), kFloats, to + 2 * toStride);
  hn::StoreU(hn::BitCast(kFloats, hn::InterleaveUpper(pairs, high01, high23)), kFloats, to + 3 * toStride);
}
#endif

/// Where column `column` of the first row goes.
HWY_INLINE float* packedColumn(float* packed, int64_t depth, int64_t column) {
  return packed + column / kPanel * kPanel * depth + column % kPanel;
}

/// Panels and strips often lie a multiple of 4 KB apart, and so evict each other from L1. Packing this many steps of
/// the depth at a time fills whole cache lines of one before it moves to the next.
constexpr int64_t kPackedSteps = 4;

void packContiguousRows(float* packed, Matrix b, int64_t depth, int64_t columns) {
  const int64_t whole = columns / kPanel * kPanel;
  for (int64_t start = 0; start < depth; start += kPackedSteps) {
    const int64_t stop = std::min(start + kPackedSteps, depth);
    for (int64_t first = 0; first < whole; first += kPanel) {
      for (int64_t k = start; k < stop; ++k) {
        ONNXFIT_UNROLLED for (int64_t j = 0; j < kPanel; j += kLanes) {
          hn::StoreU(hn::LoadU(kFloats, b.at(k, 0) + first + j), kFloats, packed + first * depth + k * kPanel + j);
        }
      }
    }
  }
  for (int64_t k = 0; k < depth; ++k) {
    forEachVector(columns - whole, [&](auto part) HWY_ATTR {
      hn::StoreU(part.load(b.at(k, whole)), kFloats, packed + whole * depth + k * kPanel + part.at);
    });
  }
}

void packPanels(float* packed, Matrix b, int64_t depth, int64_t columns) {
  if (b.columnStride == 1) return packContiguousRows(packed, b, depth, columns);
  for (int64_t first = 0; first < columns; first += kLanes) {
    float* to = packedColumn(packed, depth, first);
    int64_t k = 0;
    if (b.rowStride == 1 && first + kLanes <= columns) {
      for (; k + kTransposeDepth <= depth; k += kTransposeDepth) {
        transposeBlock(to + k * kPanel, kPanel, b.at(k, first), b.columnStride);
      }
    }
    for (; k < depth; ++k) {
      for (int64_t j = 0; j < kLanes; ++j) to[k * kPanel + j] = first + j < columns ? *b.at(k, first + j) : 0;
    }
  }
}

void packStrips(float* packed, Matrix a, int64_t rows, int64_t depth) {
  const int64_t whole = a.rowStride == 1 ? rows / kRows * kRows : 0;
  for (int64_t start = 0; start < depth; start += kPackedSteps) {
    const int64_t stop = std::min(start + kPackedSteps, depth);
    for (int64_t first = 0; first < whole; first += kRows) {
      for (int64_t k = start; k < stop; ++k) {
        std::memcpy(packed + first * depth + k * kRows, a.at(0, k) + first, kRows * sizeof(float));
      }
    }
  }
  for (int64_t k = 0; k < depth && whole < rows; ++k) {
    for (int64_t row = whole; row < rows; ++row) {
      packed[row / kRows * kRows * depth + k * kRows + row % kRows] = *a.at(row, k);
    }
  }
}

void copyBlock(float* to, int64_t toStride, Matrix from, int64_t rows, int64_t columns) {
  const bool transposes = from.rowStride == 1 && from.columnStride != 1;
  const int64_t wholeRows = transposes ? rows / kTransposeDepth * kTransposeDepth : 0;
  const int64_t wholeColumns = columns / kLanes * kLanes;
  for (int64_t column = 0; column < wholeColumns; column += kLanes) {
    for (int64_t row = 0; row < wholeRows; row += kTransposeDepth) {
      transposeBlock(to + row * toStride + column, toStride, from.at(row, column), from.columnStride);
    }
  }
  for (int64_t row = 0; row < rows; ++row, to += toStride) {
    const float* source = from.at(row, 0);
    int64_t column = row < wholeRows ? wholeColumns : 0;
    for (; column < wholeColumns && (from.columnStride == 0 || from.columnStride == 1); column += kLanes) {
      hn::StoreU(from.columnStride == 0 ? splat(*source) : hn::LoadU(kFloats, source + column), kFloats, to + column);
    }
    for (; column < columns; ++column) to[column] = source[column * from.columnStride];
  }
}

int64_t spin(int64_t rounds) {
  constexpr int kChains = kRows * kVectors;
  const volatile float unknown = 0.5F;
  const Vector factor = splat(unknown);
  Vector chains[kChains];
#pragma GCC unroll 24
  for (Vector& chain : chains) chain = splat(unknown);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Vector& chain : chains) chain = hn::MulAdd(chain, factor, factor);
  }
  Vector total = splat(0);
#pragma GCC unroll 24
  for (const Vector& chain : chains) total = hn::Add(total, chain);
  return sumOf(total) > 0 ? rounds * kChains * kLanes * 2 : 0;
}

}  // namespace

const TileRoutines* tileRoutinesHere() {
  static constexpr TileRoutines kRoutines = {kRows, kPanel, packPanels, packStrips, copyBlock, multiply, spin};
  return &kRoutines;
}

}  // namespace onnxfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxfit::cpu {

HWY_EXPORT(tileRoutinesHere);

const TileRoutines& tileRoutines() { return *HWY_DYNAMIC_DISPATCH(tileRoutinesHere)(); }

}  // namespace onnxfit::cpu
#endif
