#include "backends/cpu/simd/direct.h"

#include "backends/cpu/simd/targets.h"
#include "base/shape.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/direct.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxfit::cpu::HWY_NAMESPACE {
namespace {

#define ONNXFIT_UNROLLED _Pragma("GCC unroll 8")

constexpr int kMostRows = 4;

/// The sums of outer products, in registers. A row is a target channel. At an edge, the last row or column repeats.
template <int kRows>
struct Tile {
  static constexpr int kColumns = std::min(8, (kLanes == 16 || HWY_ARCH_ARM_A64 ? 24 : 12) / kRows);

  HWY_INLINE Tile() {
    ONNXFIT_UNROLLED for (int i = 0; i < kRows; ++i) {
      ONNXFIT_UNROLLED for (int j = 0; j < kColumns; ++j) sums[i][j] = splat(0);
    }
  }

  /// Only the shorter factor fits in the registers that are left.
  template <class Row, class Column>
  HWY_INLINE void add(const Row& row, const Column& column) {
    constexpr bool kHoldsRows = kRows <= kColumns;
    constexpr int kHeld = kHoldsRows ? kRows : kColumns;
    Vector held[kHeld];
    ONNXFIT_UNROLLED for (int k = 0; k < kHeld; ++k) held[k] = kHoldsRows ? row(k) : column(k);
    ONNXFIT_UNROLLED for (int n = 0; n < (kHoldsRows ? kColumns : kRows); ++n) {
      const Vector passing = kHoldsRows ? column(n) : row(n);
      ONNXFIT_UNROLLED for (int k = 0; k < kHeld; ++k) {
        Vector& sum = kHoldsRows ? sums[k][n] : sums[n][k];
        sum = hn::MulAdd(held[k], passing, sum);
      }
    }
  }

  Vector sums[kRows][kColumns];  // std::array would drop the vector attributes.
};

template <int kCount, class Float>
HWY_INLINE std::array<Float*, kCount> rowsFrom(Float* data, int64_t stride, int64_t first, int64_t end) {
  std::array<Float*, kCount> rows;
  ONNXFIT_UNROLLED for (int i = 0; i < kCount; ++i) rows[i] = data + std::min(first + i, end - 1) * stride;
  return rows;
}

/// A tile's columns are vectors of pixels.
template <int kRows>
void convolveRows(const DirectSum& sum, float* target, const float* source, const float* weights) {
  constexpr int kColumns = Tile<kRows>::kColumns;
  const auto [vectors, terms, targets, planeStride, weightStride] = sum;
  for (size_t first = 0; first < vectors.size(); first += kColumns) {
    std::array<const float*, kColumns> pixels;
    ONNXFIT_UNROLLED for (int j = 0; j < kColumns; ++j) {
      pixels[j] = source + vectors[std::min(first + j, vectors.size() - 1)];
    }
    for (int64_t channel = 0; channel < targets; channel += kRows) {
      const auto filters = rowsFrom<kRows>(weights, weightStride, channel, targets);
      Tile<kRows> tile;
      for (const DirectTerm term : terms) {
        tile.add([&](int i) HWY_ATTR { return splat(filters[i][term.weight]); },
                 [&](int j) HWY_ATTR { return hn::LoadU(kFloats, pixels[j] + term.source); });
      }
      const auto planes = rowsFrom<kRows>(target, planeStride, channel, targets);
      ONNXFIT_UNROLLED for (int i = 0; i < kRows; ++i) {
        ONNXFIT_UNROLLED for (int j = 0; j < kColumns; ++j) {
          hn::StoreU(tile.sums[i][j], kFloats, planes[i] + (pixels[j] - source));
        }
      }
    }
  }
}

/// A tile's columns are terms.
template <int kRows>
void correlateRows(const DirectSum& sum, float* totals, const float* source, const float* target) {
  constexpr int kColumns = Tile<kRows>::kColumns;
  const auto [vectors, terms, targets, planeStride, weightStride] = sum;
  for (int64_t channel = 0; channel < targets; channel += kRows) {
    const auto planes = rowsFrom<kRows>(target, planeStride, channel, targets);
    for (size_t first = 0; first < terms.size(); first += kColumns) {
      std::array<const float*, kColumns> pixels;
      ONNXFIT_UNROLLED for (int j = 0; j < kColumns; ++j) {
        pixels[j] = source + terms[std::min(first + j, terms.size() - 1)].source;
      }
      Tile<kRows> tile;
      for (const int64_t at : vectors) {
        tile.add([&](int i) HWY_ATTR { return hn::LoadU(kFloats, planes[i] + at); },
                 [&](int j) HWY_ATTR { return hn::LoadU(kFloats, pixels[j] + at); });
      }
      ONNXFIT_UNROLLED for (int i = 0; i < kRows; ++i) {
        ONNXFIT_UNROLLED for (int j = 0; j < kColumns; ++j) {
          if (channel + i < targets && first + j < terms.size())
            totals[(channel + i) * terms.size() + first + j] += sumOf(tile.sums[i][j]);
        }
      }
    }
  }
}

/// Tiles of equal height repeat the fewest rows.
int64_t rowsFor(const DirectSum& sum) { return ceilDiv(sum.targets, ceilDiv(sum.targets, kMostRows)); }

void convolve(const DirectSum& sum, float* target, const float* source, const float* weights) {
  static constexpr std::array kByRows = {convolveRows<1>, convolveRows<2>, convolveRows<3>, convolveRows<kMostRows>};
  kByRows[rowsFor(sum) - 1](sum, target, source, weights);
}

void correlate(const DirectSum& sum, float* totals, const float* source, const float* target) {
  static constexpr std::array kByRows = {correlateRows<1>, correlateRows<2>, correlateRows<3>,
                                         correlateRows<kMostRows>};
  kByRows[rowsFor(sum) - 1](sum, totals, source, target);
}

#undef ONNXFIT_UNROLLED

}  // namespace

const DirectRoutines* directRoutinesHere() {
  static constexpr DirectRoutines kRoutines = {kLanes, convolve, correlate};
  return &kRoutines;
}

}  // namespace onnxfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxfit::cpu {

HWY_EXPORT(directRoutinesHere);

const DirectRoutines& directRoutines() { return *HWY_DYNAMIC_DISPATCH(directRoutinesHere)(); }

}  // namespace onnxfit::cpu
#endif
