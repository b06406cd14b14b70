#include "backends/cpu/simd/tiles.h"

#include <cstring>

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/tiles.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxfit::cpu::HWY_NAMESPACE {
namespace {

struct SingleFloats {
  // The sums, one row of b and one element of a must all fit in registers: 32 with AVX-512 and on Arm, else 16.
  static constexpr int kRows = kLanes == 16 || HWY_ARCH_ARM_A64 ? TileRoutines::kMostStripRows : 4;
  static constexpr int kVectors = 3;
  static constexpr bool kScaled = false;
  static HWY_INLINE Vector add(Vector sums, Vector a, Vector b) { return hn::MulAdd(a, b, sums); }
};

constexpr int kRows = SingleFloats::kRows;
constexpr int kVectors = SingleFloats::kVectors;
constexpr int64_t kPanel = kVectors * kLanes;

template <bool kContiguousRows>
void multiplyFloats(const Strip& strip) {
  const auto multiply = stripRoutine<SingleFloats, kContiguousRows>(strip.rows);
  multiply(strip, {strip.a, strip.rows, nullptr, strip.firstStep, strip.depth},
           strip.packedDepth > 0 ? strip.packedDepth : strip.depth);
}

void multiply(const Strip& strip) {
  strip.a.columnStride == 1 ? multiplyFloats<true>(strip) : multiplyFloats<false>(strip);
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
  for (int64_t column = 0; columns <= 4 && column < columns; ++column) {
    for (int64_t row = 0; row < rows; ++row) to[row * toStride + column] = *from.at(row, column);
  }
  for (int64_t row = 0; columns > 4 && row < rows; ++row, to += toStride) {
    const float* source = from.at(row, 0);
    int64_t column = row < wholeRows ? wholeColumns : 0;
    for (; column < wholeColumns && (from.columnStride == 0 || from.columnStride == 1); column += kLanes) {
      hn::StoreU(from.columnStride == 0 ? splat(*source) : hn::LoadU(kFloats, source + column), kFloats, to + column);
    }
    for (; column < columns; ++column) to[column] = source[column * from.columnStride];
  }
}

void copyRows(float* to, int64_t toStride, Matrix from, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, to += toStride, from.data += from.rowStride)
    forEachVector(columns, [&](auto part) HWY_ATTR { hn::StoreU(part.load(from.data), kFloats, to + part.at); });
}

void addRows(float* to, int64_t toStride, Matrix from, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, to += toStride, from.data += from.rowStride)
    forEachVector(columns, [&](auto part) HWY_ATTR { part.store(hn::Add(part.load(to), part.load(from.data)), to); });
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
  static constexpr TileRoutines kRoutines = {kRows,     kPanel,   false,   packPanels, packStrips,
                                             copyBlock, copyRows, addRows, multiply,   spin};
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
