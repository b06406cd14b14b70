#include "train/contrastive.h"

#include "base/error.h"
#include "ir/builder.h"
#include "ir/composites.h"

namespace onnxfit {
namespace {

Value poolTokens(Value tokens, Value mask, Pooling pooling) {
  if (pooling == Pooling::First) return sliceAxis(tokens, 1, 0, 1);
  if (!mask) return mean(tokens, {1});
  if (mask.shape() != sublist(tokens.shape(), 0, 2)) {
    reject("\"attention_mask\" has shape {}, which does not fit the model's output {}. Check --model-output.",
           toString(mask.shape()), toString(tokens.shape()));
  }
  const Value counts = unsqueeze(cast(mask, tokens.dtype()), 2);
  return sum(tokens * (counts / maximum(sum(counts, {1}), 1.0)), {1});
}

Value pool(Value output, Value mask, Pooling pooling) {
  if (output.rank() == 3) return poolTokens(output, mask, pooling);
  if (output.rank() > 3 && pooling == Pooling::First) {
    reject("--pool first needs features of shape [batch, tokens, features]");
  }
  return output.rank() > 3 ? mean(output, range(2, output.rank())) : output;
}

Value pairCount(Value embeddings) {
  return full(embeddings.graph(), {embeddings.dtype(), {}}, static_cast<double>(embeddings.dim(0)));
}

}  // namespace

Value interleave(Value first, Value second) {
  return reshape(concat({unsqueeze(first, 1), unsqueeze(second, 1)}, 1), replaced(first.shape(), 0, 2 * first.dim(0)));
}

Value embedPairs(Value output, Value mask, int64_t pairs, Pooling pooling) {
  if (!isFloat(output.dtype()) || output.rank() < 2 || output.dim(0) != 2 * pairs) {
    reject(
        "the contrastive loss needs float features for each example, but for {} examples the model's output is {}. "
        "Choose another with --model-output.",
        2 * pairs, toString(output.type()));
  }
  output.graph().setOrigin("the loss");
  const Value features = flatten(pool(output, mask, pooling), 1);
  // As in PyTorch, a length below 1e-12 counts as that.
  const Value length = sqrt(maximum(sum(square(features), {1}), 1e-24));
  return reshape(features / length, {pairs, 2, features.dim(1)});
}

PairScores comparePairs(Value embeddings, double temperature) {
  const auto member = [&](int64_t which) { return squeeze(sliceAxis(embeddings, 1, which, 1), 1); };
  const Value logits = matmul(member(0) / temperature, transposeMatrix(member(1)));
  const Value own = iota(logits.graph(), {logits.dim(0)}, 0);
  return {crossEntropy(logits, own), equal(squeeze(argMax(logits, 1), 1), own)};
}

Objective contrastiveLoss(Value embeddings, double temperature) {
  const PairScores scores = comparePairs(embeddings, temperature);
  return {total(scores.losses), pairCount(embeddings), total(cast(scores.isCorrect, embeddings.dtype()))};
}

Objective shareOfContrastiveLoss(Value embeddings, Value earlier, Value slopes, Value losses) {
  return {total((embeddings - earlier) * slopes) + total(losses), pairCount(embeddings)};
}

}  // namespace onnxfit
