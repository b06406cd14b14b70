// What the attention primitives mean.
#pragma once

#include "ir/graph.h"

namespace onnxfit {

constexpr bool isPackedAttention(Op op) { return op == Op::PackedAttention || op == Op::PackedAttentionGrad; }
constexpr bool isAttentionGrad(Op op) { return op == Op::AttentionGrad || op == Op::PackedAttentionGrad; }

/// The number of operands that have heads of rows. A packed node's places follow them.
constexpr size_t countAttentionTensors(Op op) { return isAttentionGrad(op) ? 7 : 3; }
/// The bias's position among the operands. The operands from there on are the terms, or the Inputs of their {body}.
constexpr size_t firstAttentionTerm(Op op) { return countAttentionTensors(op) + (isPackedAttention(op) ? 2 : 0); }

/// What acts on each score, all of shape [B, H, S, T].
struct AttentionTerms {
  Value bias;
  Value shown;  ///< Optional. Where it is false, the score is the bias alone.
  Value kept;   ///< Only with {boost}. The weights that dropout keeps, and multiplies by {boost}.

  /// Adds the nodes of a {body} to the operands' graph.
  static AttentionTerms of(const Node& attention, const Values& operands);
};

/// Repeats each head of [B, G, T, D] in place until there are `heads`.
Value repeatHeads(Value x, int64_t heads);

/// For any of the four primitives.
Values decomposeAttention(const Node& attention, const Values& operands);
/// The gradient of the scores, which is also that of the bias.
Value attentionScoreGradient(const Node& attentionGrad);

}  // namespace onnxfit
