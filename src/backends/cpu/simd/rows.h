// Routines on one contiguous row of floats, in the best instruction set that the processor has.
#pragma once

#include <cstdint>

namespace onnxfit::cpu {

/// The largest of a row's scores, and the sum of e^(score - largest).
struct SoftmaxStatistics {
  float largest;
  float total;
};

/// The range from the first to the last key to which a row's bias leaves any weight. It is never empty.
struct VisibleKeys {
  int64_t begin;
  int64_t end;
  bool isPlain;  ///< Within the range, the mask changes no score.
};

/// A score is scale * product + bias, or the bias alone where `shown` is 0. Either may be null.
struct ScoreMask {
  const float* bias;
  const float* shown;
};

/// Rows of attention's products that share their mask and their dropout.
struct ScoreRows {
  int64_t rows;
  int64_t keys;
  int64_t stride;
  float scale;
  ScoreMask mask;
  const float* kept;  ///< Null, or 0 where dropout removes a weight and 1 where it multiplies it by `boost`.
  float boost;
};

struct NormStatistics {
  float mean;
  float inverseDeviation;
};

/// Unless it says otherwise, a routine may write its result over any row that it reads.
struct RowRoutines {
  /// y = softmax(scale * x + bias). The bias may be null.
  SoftmaxStatistics (*softmax)(float* y, const float* x, float scale, const float* bias, int64_t count);
  void (*softmaxGrad)(float* dx, const float* y, const float* dy, int64_t count);

  /// Both work in place on the columns of a matrix.
  void (*softmaxAcross)(float* x, int64_t stride, int64_t rows, int64_t columns);
  void (*softmaxGradAcross)(float* y, const float* dy, int64_t stride, int64_t rows, int64_t columns);
  VisibleKeys (*visibleKeys)(const float* bias, int64_t count);
  /// Turns products into e^(score - largest), times `kept`. It first raises each row's `largest` to its largest score,
  /// and sets its `total` to the sum without `kept`.
  void (*attentionWeights)(float* products, const ScoreRows& scores, SoftmaxStatistics* statistics);
  /// Turns `products` into the weights again, and `dWeights` into the products' gradient. A weighted sum is y . dy.
  void (*attentionGrad)(float* products, float* dWeights, const ScoreRows& scores, const SoftmaxStatistics* statistics,
                        const float* weightedSums);

  float (*logSumExp)(const float* x, int64_t count);
  /// y = factor * e^(x - shift), where x - shift is at most 0.
  void (*scaledExp)(float* y, const float* x, float shift, float factor, int64_t count);

  NormStatistics (*layerNorm)(float* y, const float* x, const float* scale, const float* bias, float epsilon,
                              int64_t count);
  /// Adds this row's share to dScale and dBias.
  void (*layerNormGrad)(float* dx, float* dScale, float* dBias, const float* x, const float* scale, const float* dy,
                        NormStatistics statistics, int64_t count);

  float (*dot)(const float* a, const float* b, int64_t count);
  void (*scaleBy)(float* x, float factor, int64_t count);
  void (*addTo)(float* sums, const float* x, int64_t count);
  void (*addScaledTo)(float* sums, const float* x, float factor, int64_t count);
  /// Where x beats `maxima`, or is the first NaN, takes it and records `position`.
  void (*takeMaxima)(float* maxima, int32_t* positions, const float* x, int32_t position, int64_t count);
  void (*fillUniform)(float* y, uint64_t seed, uint64_t stream, int64_t first, int64_t count);
};

const RowRoutines& rowRoutines();

}  // namespace onnxfit::cpu
