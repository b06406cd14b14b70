#include "backends/cpu/simd/rows.h"

#include <cmath>

#include "backends/cpu/simd/targets.h"
#include "base/random.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/rows.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxfit::cpu::HWY_NAMESPACE {
namespace {

SoftmaxStatistics softmax(float* y, const float* x, float scale, const float* bias, int64_t count) {
  Vector maxima = splat(-kInfinity);
  forEachVector(count, [&](auto part) HWY_ATTR {
    const Vector score = hn::MulAdd(part.load(x), splat(scale), bias != nullptr ? part.load(bias) : splat(0));
    part.store(score, y);
    maxima = hn::Max(maxima, part.orElse(score, -kInfinity));
  });
  const float largest = maxOf(maxima);
  Vector totals = splat(0);
  forEachVector(count, [&](auto part) HWY_ATTR {
    const Vector weight = expBounded(hn::Sub(part.load(y), splat(largest)));
    part.store(weight, y);
    totals = hn::Add(totals, part.orElse(weight, 0));
  });
  const float total = sumOf(totals);
  const Vector factor = splat(1 / total);
  forEachVector(count, [&](auto part) HWY_ATTR { part.store(hn::Mul(part.load(y), factor), y); });
  return {largest, total};
}

float dot(const float* a, const float* b, int64_t count) {
  Vector total = splat(0);
  forEachVector(count, [&](auto part) HWY_ATTR { total = hn::MulAdd(part.load(a), part.load(b), total); });
  return sumOf(total);
}

void softmaxGrad(float* dx, const float* y, const float* dy, int64_t count) {
  const Vector weightedSum = splat(dot(y, dy, count));
  forEachVector(
      count, [&](auto part) HWY_ATTR { part.store(hn::Mul(part.load(y), hn::Sub(part.load(dy), weightedSum)), dx); });
}

void softmaxAcross(float* x, int64_t stride, int64_t rows, int64_t columns) {
  forEachVector(columns, [&](auto part) HWY_ATTR {
    Vector largest = part.load(x);
    for (int64_t row = 1; row < rows; ++row) largest = hn::Max(largest, part.load(x + row * stride));
    Vector total = splat(0);
    for (int64_t row = 0; row < rows; ++row) {
      const Vector weight = expBounded(hn::Sub(part.load(x + row * stride), largest));
      part.store(weight, x + row * stride);
      total = hn::Add(total, weight);
    }
    const Vector share = hn::Div(splat(1), total);
    for (int64_t row = 0; row < rows; ++row) part.store(hn::Mul(part.load(x + row * stride), share), x + row * stride);
  });
}

void softmaxGradAcross(float* y, const float* dy, int64_t stride, int64_t rows, int64_t columns) {
  forEachVector(columns, [&](auto part) HWY_ATTR {
    Vector total = splat(0);
    for (int64_t at = 0; at < rows * stride; at += stride)
      total = hn::MulAdd(part.load(y + at), part.load(dy + at), total);
    for (int64_t at = 0; at < rows * stride; at += stride)
      part.store(hn::Mul(part.load(y + at), hn::Sub(part.load(dy + at), total)), y + at);
  });
}

VisibleKeys visibleKeys(const float* bias, int64_t count) {
  Vector maxima = splat(-kInfinity);
  Vector zeros = splat(0);
  forEachVector(count, [&](auto part) HWY_ATTR {
    const Vector x = part.orElse(part.load(bias), -kInfinity);
    maxima = hn::Max(maxima, x);
    zeros = hn::Add(zeros, hn::IfThenElseZero(hn::Eq(x, splat(0)), splat(1)));
  });
  // A key whose bias is this far below the largest is hidden: products that large would make the softmax noise. The
  // limit is relative, because in a row that a finite fill masks entirely, every key still counts.
  constexpr float kHopeless = 1e8F;
  const float largest = maxOf(maxima);
  const float limit = largest - kHopeless;
  const auto allHidden = [&](int64_t at) HWY_ATTR {
    return hn::AllTrue(kFloats, hn::Lt(hn::LoadU(kFloats, bias + at), splat(limit)));
  };
  int64_t begin = 0;
  int64_t end = count;
  while (end - begin > kLanes && allHidden(begin)) begin += kLanes;
  while (end - begin > kLanes && allHidden(end - kLanes)) end -= kLanes;
  while (end - begin > 1 && bias[begin] < limit) ++begin;
  while (end - begin > 1 && bias[end - 1] < limit) --end;
  return {begin, end, largest == 0 && sumOf(zeros) == static_cast<float>(end - begin)};
}

/// `x`, or 0 where `flags` is given and has a 0.
template <class Part>
HWY_INLINE Vector onlyWhere(const float* flags, Part part, Vector x) {
  return flags != nullptr ? hn::IfThenZeroElse(hn::Eq(part.load(flags), splat(0)), x) : x;
}

template <class Part>
HWY_INLINE Vector scoreOf(Vector product, Vector scale, ScoreMask mask, Part part) {
  return hn::MulAdd(onlyWhere(mask.shown, part, product), scale,
                    mask.bias != nullptr ? part.load(mask.bias) : splat(0));
}

bool isPlain(const ScoreRows& scores) { return scores.mask.bias == nullptr && scores.kept == nullptr; }

template <bool kIsPlain>
void attentionWeightsOf(float* products, const ScoreRows& scores, SoftmaxStatistics* statistics) {
  const ScoreMask mask = kIsPlain ? ScoreMask{} : scores.mask;
  const float* const kept = kIsPlain ? nullptr : scores.kept;
  const Vector scale = splat(scores.scale);
  // Two loops, so that one row's work fills the wait for another's maximum.
  for (int64_t row = 0; row < scores.rows; ++row) {
    const float* x = products + row * scores.stride;
    Vector maxima = splat(statistics[row].largest);
    forEachVector(
        scores.keys, [&](auto part) HWY_ATTR __attribute__((always_inline)) {
          maxima = hn::Max(maxima, part.orElse(scoreOf(part.load(x), scale, mask, part), -kInfinity));
        });
    statistics[row].largest = maxOf(maxima);
  }
  for (int64_t row = 0; row < scores.rows; ++row) {
    float* x = products + row * scores.stride;
    const Vector shift = splat(statistics[row].largest == -kInfinity ? 0 : statistics[row].largest);
    Vector totals = splat(0);
    forEachVector(
        scores.keys, [&](auto part) HWY_ATTR __attribute__((always_inline)) {
          const Vector weight = expBounded(hn::Sub(scoreOf(part.load(x), scale, mask, part), shift));
          part.store(onlyWhere(kept, part, weight), x);
          totals = hn::Add(totals, part.orElse(weight, 0));
        });
    statistics[row].total = sumOf(totals);
  }
}

void attentionWeights(float* products, const ScoreRows& scores, SoftmaxStatistics* statistics) {
  (isPlain(scores) ? attentionWeightsOf<true> : attentionWeightsOf<false>)(products, scores, statistics);
}

template <bool kIsPlain>
void attentionGradOf(float* products, float* dWeights, const ScoreRows& scores, const SoftmaxStatistics* statistics,
                     const float* weightedSums) {
  const ScoreMask mask = kIsPlain ? ScoreMask{} : scores.mask;
  const float* const kept = kIsPlain ? nullptr : scores.kept;
  const Vector scale = splat(scores.scale);
  for (int64_t row = 0; row < scores.rows; ++row, products += scores.stride, dWeights += scores.stride) {
    const Vector largest = splat(statistics[row].largest);
    const Vector factor = splat(scores.boost / statistics[row].total);
    const Vector weightedSum = splat(kIsPlain ? weightedSums[row] : weightedSums[row] / scores.boost);
    forEachVector(
        scores.keys, [&](auto part) HWY_ATTR __attribute__((always_inline)) {
          const Vector score = scoreOf(part.load(products), scale, mask, part);
          const Vector weight = hn::Mul(expBounded(hn::Sub(score, largest)), factor);
          const Vector dScore = hn::Sub(onlyWhere(kept, part, part.load(dWeights)), weightedSum);
          part.store(onlyWhere(kept, part, weight), products);
          part.store(onlyWhere(mask.shown, part, hn::Mul(hn::Mul(weight, scale), dScore)), dWeights);
        });
  }
}

void attentionGrad(float* products, float* dWeights, const ScoreRows& scores, const SoftmaxStatistics* statistics,
                   const float* weightedSums) {
  const auto routine = isPlain(scores) ? attentionGradOf<true> : attentionGradOf<false>;
  routine(products, dWeights, scores, statistics, weightedSums);
}

float logSumExp(const float* x, int64_t count) {
  Vector maxima = splat(-kInfinity);
  forEachVector(count, [&](auto part) HWY_ATTR { maxima = hn::Max(maxima, part.orElse(part.load(x), -kInfinity)); });
  const float largest = maxOf(maxima);
  // A vocabulary's many tiny terms would be rounded away against a float total near 1.
  constexpr int64_t kRun = 64 * kLanes;
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Vector totals = splat(0);
    forEachVector(std::min(kRun, count - first), [&](auto part) HWY_ATTR {
      totals = hn::Add(totals, part.orElse(expBounded(hn::Sub(part.load(x + first), splat(largest))), 0));
    });
    total += sumOf(totals);
  }
  return static_cast<float>(largest + std::log(total));
}

void scaledExp(float* y, const float* x, float shift, float factor, int64_t count) {
  forEachVector(count, [&](auto part) HWY_ATTR {
    part.store(hn::Mul(expBounded(hn::Sub(part.load(x), splat(shift))), splat(factor)), y);
  });
}

NormStatistics layerNorm(float* y, const float* x, const float* scale, const float* bias, float epsilon,
                         int64_t count) {
  const auto length = static_cast<float>(count);
  Vector totals = splat(0);
  forEachVector(count, [&](auto part) HWY_ATTR { totals = hn::Add(totals, part.load(x)); });
  const float mean = sumOf(totals) / length;
  totals = splat(0);
  forEachVector(count, [&](auto part) HWY_ATTR {
    const Vector centred = part.orElse(hn::Sub(part.load(x), splat(mean)), 0);
    totals = hn::MulAdd(centred, centred, totals);
  });
  const float inverseDeviation = 1 / std::sqrt(sumOf(totals) / length + epsilon);
  forEachVector(count, [&](auto part) HWY_ATTR {
    const Vector normal = hn::Mul(hn::Sub(part.load(x), splat(mean)), splat(inverseDeviation));
    part.store(hn::MulAdd(normal, part.load(scale), part.load(bias)), y);
  });
  return {mean, inverseDeviation};
}

void layerNormGrad(float* dx, float* dScale, float* dBias, const float* x, const float* scale, const float* dy,
                   NormStatistics statistics, int64_t count) {
  const Vector mean = splat(statistics.mean);
  const Vector inverseDeviation = splat(statistics.inverseDeviation);
  Vector plain = splat(0);
  Vector weighted = splat(0);
  forEachVector(count, [&](auto part) HWY_ATTR {
    const Vector normal = hn::Mul(hn::Sub(part.load(x), mean), inverseDeviation);
    const Vector gradient = part.load(dy);
    const Vector dNormal = hn::Mul(gradient, part.load(scale));
    plain = hn::Add(plain, dNormal);
    weighted = hn::MulAdd(dNormal, normal, weighted);
    part.store(hn::MulAdd(gradient, normal, part.load(dScale)), dScale);
    part.store(hn::Add(gradient, part.load(dBias)), dBias);
  });
  plain = splat(sumOf(plain) / static_cast<float>(count));
  weighted = splat(sumOf(weighted) / static_cast<float>(count));
  forEachVector(count, [&](auto part) HWY_ATTR {
    const Vector normal = hn::Mul(hn::Sub(part.load(x), mean), inverseDeviation);
    const Vector centred = hn::MulSub(part.load(dy), part.load(scale), plain);
    part.store(hn::Mul(hn::NegMulAdd(normal, weighted, centred), inverseDeviation), dx);
  });
}

void scaleBy(float* x, float factor, int64_t count) {
  forEachVector(count, [&](auto part) HWY_ATTR { part.store(hn::Mul(part.load(x), splat(factor)), x); });
}

void addTo(float* sums, const float* x, int64_t count) {
  forEachVector(count, [&](auto part) HWY_ATTR { part.store(hn::Add(part.load(sums), part.load(x)), sums); });
}

void addScaledTo(float* sums, const float* x, float factor, int64_t count) {
  forEachVector(
      count, [&](auto part) HWY_ATTR { part.store(hn::MulAdd(part.load(x), splat(factor), part.load(sums)), sums); });
}

void takeMaxima(float* maxima, int32_t* positions, const float* x, int32_t position, int64_t count) {
  // The positions are only moved, so they can travel as the bits of floats.
  auto* places = reinterpret_cast<float*>(positions);
  const Vector place = hn::BitCast(kFloats, hn::Set(hn::RebindToSigned<Floats>(), position));
  forEachVector(count, [&](auto part) HWY_ATTR {
    const Vector best = part.load(maxima);
    const Vector candidate = part.load(x);
    const auto keep = hn::Or(hn::Le(candidate, best), hn::IsNaN(best));
    part.store(hn::IfThenElse(keep, best, candidate), maxima);
    part.store(hn::IfThenElse(keep, part.load(places), place), places);
  });
}

void fillUniform(float* y, uint64_t seed, uint64_t stream, int64_t first, int64_t count) {
  const RandomStream numbers = RandomStream(seed).fork(stream);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = numbers.uniform(first + i);
}

}  // namespace

const RowRoutines* rowRoutinesHere() {
  static constexpr RowRoutines kRoutines = {
      softmax,       softmaxGrad, softmaxAcross, softmaxGradAcross, visibleKeys,   attentionWeights,
      attentionGrad, logSumExp,   scaledExp,     layerNorm,         layerNormGrad, dot,
      scaleBy,       addTo,       addScaledTo,   takeMaxima,        fillUniform};
  return &kRoutines;
}

}  // namespace onnxfit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxfit::cpu {

HWY_EXPORT(rowRoutinesHere);

const RowRoutines& rowRoutines() { return *HWY_DYNAMIC_DISPATCH(rowRoutinesHere)(); }

}  // namespace onnxfit::cpu
#endif
