#include "backends/cpu/simd/winograd.h"

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/winograd.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxfit::cpu::HWY_NAMESPACE {
namespace {

#define ONNXFIT_UNROLLED _Pragma("GCC unroll 6")

// A line of numbers is a polynomial's coefficients, and its points are the values at 0, p, -p, q, -q and infinity.
// These p and q are exact in binary, and their powers stay closer to 1 than those of the usual 1 and 2.
constexpr float kP = 0.75F;
constexpr float kQ = 1.5F;
constexpr float kPP = kP * kP;
constexpr float kQQ = kQ * kQ;
/// The denominators of Lagrange's interpolation, inverted. They go with the weights, which are transformed least often.
constexpr float kAtP = 1 / (2 * kPP * (kPP - kQQ));
constexpr float kAtQ = 1 / (2 * kQQ * (kQQ - kPP));
constexpr std::array<float, kPatchSide> kLagrangeFactors = {1 / (kPP * kQQ), kAtP, kAtP, kAtQ, kAtQ, 1};

template <int kSize>
struct Line {
  Vector at[kSize];  // std::array would drop the vector attributes.
};
using Points = Line<kPatchSide>;

HWY_INLINE Vector plus(Vector a, float factor, Vector b) { return hn::MulAdd(splat(factor), b, a); }

template <int kSize>
HWY_INLINE Points evaluate(Line<kSize> line) {
  const auto& c = line.at;
  const Vector evenP = plus(c[0], kPP, c[2]);
  const Vector evenQ = plus(c[0], kQQ, c[2]);
  const Vector oddP = kSize > 3 ? plus(c[1], kPP, c[kSize - 1]) : c[1];
  const Vector oddQ = kSize > 3 ? plus(c[1], kQQ, c[kSize - 1]) : c[1];
  return {c[0],        plus(evenP, kP, oddP), plus(evenP, -kP, oddP), plus(evenQ, kQ, oddQ), plus(evenQ, -kQ, oddQ),
          c[kSize - 1]};
}

template <int kSize>
HWY_INLINE Line<kSize> evaluateAdjoint(Points points) {
  const auto& v = points.at;
  const Vector evenP = hn::Add(v[1], v[2]);
  const Vector evenQ = hn::Add(v[3], v[4]);
  const Vector oddP = hn::Sub(v[1], v[2]);
  const Vector oddQ = hn::Sub(v[3], v[4]);
  Line<kSize> line = {hn::Add(hn::Add(v[0], evenP), evenQ), plus(hn::Mul(splat(kP), oddP), kQ, oddQ)};
  if constexpr (kSize > 3) {
    line.at[2] = plus(hn::Mul(splat(kPP), evenP), kQQ, evenQ);
    line.at[3] = plus(plus(v[5], kPP * kP, oddP), kQQ * kQ, oddQ);
  } else {
    line.at[2] = plus(plus(v[5], kPP, evenP), kQQ, evenQ);
  }
  return line;
}

/// Each point's row has the coefficients of the polynomial that is zero at all the other points.
HWY_INLINE Points interpolateAdjoint(Line<kPatchSide> line) {
  const auto& d = line.at;
  const Vector evenP = plus(d[4], -kQQ, d[2]);
  const Vector evenQ = plus(d[4], -kPP, d[2]);
  const Vector oddP = plus(d[3], -kQQ, d[1]);
  const Vector oddQ = plus(d[3], -kPP, d[1]);
  return {plus(plus(d[4], -kPP - kQQ, d[2]), kPP * kQQ, d[0]),
          plus(evenP, kP, oddP),
          plus(evenP, -kP, oddP),
          plus(evenQ, kQ, oddQ),
          plus(evenQ, -kQ, oddQ),
          plus(plus(d[5], -kPP - kQQ, d[3]), kPP * kQQ, d[1])};
}

HWY_INLINE Points scaled(Points points) {
  ONNXFIT_UNROLLED for (int i = 0; i < kPatchSide; ++i) {
    points.at[i] = hn::Mul(points.at[i], splat(kLagrangeFactors[i]));
  }
  return points;
}

HWY_INLINE Points windowToPoints(Line<kWindowSide> line) { return scaled(evaluate(line)); }
HWY_INLINE Line<kWindowSide> pointsToWindow(Points points) { return evaluateAdjoint<kWindowSide>(scaled(points)); }

/// Transforms each column of a square, and then each row.
template <int kFrom, int kTo, Line<kTo> (*kTransform)(Line<kFrom>), class To, class From, bool kAdds = false>
void transformSquare(To to, From from, int64_t count) {
  for (WholeVector part{0}; part.at < count; part.at += kLanes) {
    // Without the braces, NEON would need an implicit constructor, which lacks the instruction set's attributes.
    Line<kFrom> rows[kTo] = {};
    ONNXFIT_UNROLLED for (int j = 0; j < kFrom; ++j) {
      Line<kFrom> column = {};
      ONNXFIT_UNROLLED for (int i = 0; i < kFrom; ++i) column.at[i] = part.load(from[i * kFrom + j]);
      const Line<kTo> transformed = kTransform(column);
      ONNXFIT_UNROLLED for (int i = 0; i < kTo; ++i) rows[i].at[j] = transformed.at[i];
    }
    ONNXFIT_UNROLLED for (int i = 0; i < kTo; ++i) {
      const Line<kTo> row = kTransform(rows[i]);
      ONNXFIT_UNROLLED for (int j = 0; j < kTo; ++j) {
        float* place = to[i * kTo + j];
        part.store(kAdds ? hn::Add(part.load(place), row.at[j]) : row.at[j], place);
      }
    }
  }
}

#undef ONNXFIT_UNROLLED

}  // namespace

const WinogradRoutines* winogradRoutinesHere() {
  static constexpr WinogradRoutines kRoutines = {
      .fromPatch = transformSquare<kPatchSide, kPatchSide, interpolateAdjoint, Spaced, const Pixels&>,
      .fromWindow = transformSquare<kWindowSide, kPatchSide, windowToPoints, Spaced, Spaced>,
      .toTile = transformSquare<kPatchSide, kTileSide, evaluateAdjoint<kTileSide>, const Pixels&, Spaced>,
      .addToWindow = transformSquare<kPatchSide, kWindowSide, pointsToWindow, Spaced, Spaced, /*kAdds=*/true>,
      .fromTile = transformSquare<kTileSide, kPatchSide, evaluate<kTileSide>, Spaced, const Pixels&>};
  return &kRoutines;
}

}  // namespace onnxfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxfit::cpu {

HWY_EXPORT(winogradRoutinesHere);

const WinogradRoutines& winogradRoutines() { return *HWY_DYNAMIC_DISPATCH(winogradRoutinesHere)(); }

}  // namespace onnxfit::cpu
#endif
