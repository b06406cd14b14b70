// The contrastive loss. An example is a pair, whose first member must pick its second among all those of the batch.
#pragma once

#include "train/loss.h"

namespace onnxfit {

/// The members of each pair as neighbouring examples, so that the model runs once and replicas keep pairs together.
Value interleave(Value first, Value second);

/// Vectors of length 1 in the shape [pairs, 2, features], from the model's output for interleaved examples. `mask`, if
/// not null, is 0 for the tokens that are padding.
Value embedPairs(Value output, Value mask, int64_t pairs, Pooling pooling);

/// For each pair.
struct PairScores {
  Value losses;
  Value isCorrect;
};

PairScores comparePairs(Value embeddings, double temperature);

Objective contrastiveLoss(Value embeddings, double temperature);

/// The share of some pairs in the loss of a larger batch. They had these `losses` there, and the sum of all losses had
/// these `slopes` at their `earlier` embeddings. Its value is the sum of their losses, and its gradient those slopes.
Objective shareOfContrastiveLoss(Value embeddings, Value earlier, Value slopes, Value losses);

}  // namespace onnxfit
