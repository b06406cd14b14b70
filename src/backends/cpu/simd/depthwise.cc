#include "backends/cpu/simd/depthwise.h"

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/depthwise.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxfit::cpu::HWY_NAMESPACE {
namespace {

#define ONNXFIT_UNROLLED _Pragma("GCC unroll 8")

template <int kLength>
HWY_NOINLINE void convolveRun(const DepthwiseRow& row, const PixelRun& run, float* target, const float* source,
                              const float* weights) {
  const int64_t sourceStep = row.sourceStep;
  forEachVector(
      row.channels, [&](auto part) HWY_ATTR __attribute__((always_inline)) {
        Vector sums[kLength];  // std::array would drop the vector attributes.
        ONNXFIT_UNROLLED for (Vector& sum : sums) sum = splat(0);
        for (const DepthwiseTap& down : row.taps) {
          for (const DepthwiseTap& across : run.taps) {
            const Vector weight = part.load(weights + down.weight + across.weight);
            const float* pixels = source + down.source + across.source;
            ONNXFIT_UNROLLED for (int i = 0; i < kLength; ++i) {
              sums[i] = hn::MulAdd(part.load(pixels + i * sourceStep), weight, sums[i]);
            }
          }
        }
        ONNXFIT_UNROLLED for (int i = 0; i < kLength; ++i)
            part.store(sums[i], target + run.target + i * row.targetStep);
      });
}

template <int kLength>
HWY_NOINLINE void correlateRun(const DepthwiseRow& row, const PixelRun& run, float* weights, const float* source,
                               const float* target) {
  const int64_t sourceStep = row.sourceStep;
  // Vector stores may alias anything, so the loops' bounds are read first.
  const std::span<const DepthwiseTap> rowTaps = row.taps;
  const std::span<const DepthwiseTap> runTaps = run.taps;
  forEachVector(
      row.channels, [&](auto part) HWY_ATTR __attribute__((always_inline)) {
        Vector targets[kLength];
        ONNXFIT_UNROLLED for (int i = 0; i < kLength; ++i) targets[i] =
            part.load(target + run.target + i * row.targetStep);
        for (const DepthwiseTap down : rowTaps) {
          for (const DepthwiseTap across : runTaps) {
            const float* pixels = source + down.source + across.source;
            Vector sum = hn::Mul(part.load(pixels), targets[0]);
            ONNXFIT_UNROLLED for (int i = 1; i < kLength; ++i) {
              sum = hn::MulAdd(part.load(pixels + i * sourceStep), targets[i], sum);
            }
            float* weight = weights + down.weight + across.weight;
            part.store(hn::Add(part.load(weight), sum), weight);
          }
        }
      });
}

/// Instantiates the routines for every length that a run can have. `kLess` lists those lengths minus one.
template <int... kLess>
constexpr DepthwiseRoutines routinesFor(std::integer_sequence<int, kLess...> /*lengths*/) {
  return {[](const DepthwiseRow& row, float* target, const float* source, const float* weights) {
            static constexpr std::array kByLength = {convolveRun<kLess + 1>...};
            for (const PixelRun& run : row.runs) kByLength[run.length - 1](row, run, target, source, weights);
          },
          [](const DepthwiseRow& row, float* weights, const float* source, const float* target) {
            static constexpr std::array kByLength = {correlateRun<kLess + 1>...};
            for (const PixelRun& run : row.runs) kByLength[run.length - 1](row, run, weights, source, target);
          }};
}

#undef ONNXFIT_UNROLLED

}  // namespace

const DepthwiseRoutines* depthwiseRoutinesHere() {
  static constexpr DepthwiseRoutines kRoutines = routinesFor(std::make_integer_sequence<int, PixelRun::kLongest>());
  return &kRoutines;
}

}  // namespace onnxfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxfit::cpu {

HWY_EXPORT(depthwiseRoutinesHere);

const DepthwiseRoutines& depthwiseRoutines() { return *HWY_DYNAMIC_DISPATCH(depthwiseRoutinesHere)(); }

}  // namespace onnxfit::cpu
#endif
