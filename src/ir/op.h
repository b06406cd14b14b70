#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace onnxfit {

/// The primitives. Attributes are in braces. "Declared" ones are told their result type; the rest infer it.
enum class Op : uint8_t {
  // Leaves, all declared but Constant.
  Input,     ///< {name}: fed on every run.
  State,     ///< {name}: lives from run to run: a weight, a moment, a statistic.
  Constant,  ///< {value}

  // Elementwise. All operands have the result's shape: broadcasting is a node of its own.
  Neg,
  Abs,
  Exp,
  Log,
  Log1p,
  Sqrt,
  Tanh,
  Sigmoid,
  Erf,
  Sin,
  Cos,
  Floor,
  Round,  ///< Halves go to the even neighbour.
  Add,
  Sub,
  Mul,
  Div,  ///< Integers round towards zero, and x / 0 is 0.
  Rem,  ///< With the dividend's sign.
  Pow,
  Max,  ///< Like Min, propagates NaN.
  Min,
  And,  ///< Like Or and Xor: logical on bool, bitwise on integers.
  Or,
  Xor,
  Equal,
  Less,
  LessEqual,
  Select,  ///< condition, ifTrue, ifFalse
  Cast,    ///< Declared.
  /// float32 x, key: x rounded up or down to a bfloat16's digits by chance, so that it is x on average over the keys.
  StochasticRound,
  Gelu,      ///< {tanh}: the exact form, or the tanh approximation.
  GeluGrad,  ///< x, dy {tanh}

  // Views: other ways to address the operand's elements. All declared but Transpose.
  Reshape,
  Transpose,  ///< {order}: result axis i is operand axis order[i].
  Broadcast,  ///< Stretches axes of size 1. The rank stays.
  Slice,      ///< {start, step}: result[i] = operand[start + i * step] on every axis.

  // Movement.
  Copy,    ///< The same value, in memory of its own.
  Pad,     ///< Declared. {start, step}: the adjoint of Slice, zero elsewhere.
  Concat,  ///< {axis}
  Gather,  ///< data, int64 indices {axis}: numpy.take, giving zeros for an index outside [0, size).
  /// base, indices, updates {axis}: base plus the adjoint of Gather. Both take a {scratch} hint. With {local}, which
  /// has the units of the data and of the indices, they promise that no index leaves its replica's part of the data.
  ScatterAdd,
  /// base, indices, updates {axis, combine}: like ScatterAdd, but by "mul", "max" or "min", or keeping the "last".
  Scatter,
  CheckIndex,  ///< {low, high, noun, optional except}: its int64 operand, or an error unless low <= it < high.
  /// int64 indices {size, capacity} -> the distinct ones in [0, size), rising and then -1 up to the capacity, which
  /// must suffice; and the place of each index in that list, or -1.
  Unique,

  // Along axes. Reduced axes stay, with size 1.
  ReduceSum,  ///< {axes}, like the next three.
  ReduceMax,
  ReduceMin,
  ReduceProd,
  ArgMax,   ///< {axis}: the first of equal maxima.
  ArgSort,  ///< {axis, descending}: the positions in sorted order. Stable, and NaN is the largest.
  CumSum,   ///< {axis}

  MatMul,  ///< [batch..., M, K] x [batch..., K, N]

  // Sliding windows over [N, C, spatial...]: {strides, dilations, padding}, all declared. `padding` is that at
  // the start of each axis; the declared shape implies the rest.
  Conv,            ///< x, w {groups}
  ConvInputGrad,   ///< dy, w {groups}
  ConvWeightGrad,  ///< x, dy {groups}
  MaxPool,         ///< x {window} -> maxima, and the int32 spatial position of the first of each.
  MaxPoolGrad,     ///< dy, positions
  SumPool,         ///< x {window}
  SumPoolGrad,     ///< dy {window}

  /// Declared. int64 [key, first example] {stream, per_example}: float32 in [0, 1). Element i is the number at
  /// position `first example * per_example + i`, so it does not depend on how the batch was split. An optional second
  /// operand has the i at which each row starts.
  Random,

  /// emissions [N, T, 1 + L], labels [N, L], frames [N, 1] -> losses [N, 1], occupancy. The emissions are the
  /// log-probabilities of the blank and of each label, and labels end at a negative one. A loss is minus the logarithm
  /// of the sum over all alignments, and the occupancy is each emission's share in that sum.
  Ctc,

  // A plugin's operator: {operator, inputs, independent}, and the ONNX node's attributes. Both are declared.
  Custom,
  CustomGrad,  ///< inputs..., outputs..., their gradients... -> the inputs' gradients

  // Between replicas: {grouping, reduction}, as collective.h reads them. Each takes any number of tensors of one dtype,
  // and has a result for each. Once it has a {turn}, every replica starts it in that order, needed or not.
  AllReduce,
  ReduceScatter,  ///< Declared, as vectors: this member's chunk of each reduction, padded with zeros to that type.
  AllGather,      ///< Declared: the members' chunks, joined. An operand may be longer than its chunk.
  Send,           ///< {peer}, in place of {grouping, reduction}. Its one result is empty.
  Receive,        ///< Declared. {peer}: the operands of that rank's next Send to this one.
  Place,          ///< {as}: its operand, and a PlaceMode that tells the partitioner how ranks hold it from here on.
  /// value, carrier: the value, but its gradient goes to the carrier. With {rounds}, it is the carrier but for
  /// rounding.
  StraightThrough,

  // Composites, each defined by its decomposition in composites.cc. So are Gelu and GeluGrad.
  Softmax,           ///< x: over the last axis.
  SoftmaxGrad,       ///< y, dy
  CrossEntropy,      ///< logits [R, C], labels [R, 1] -> losses, logSumExp. A label outside [0, C) costs 0.
  CrossEntropyGrad,  ///< logits, labels, logSumExp, dLosses
  LayerNorm,         ///< x [R, C], scale [1, C], bias [1, C] {epsilon} -> y, mean, inverseDeviation
  LayerNormGrad,     ///< x, scale, mean, inverseDeviation, dy -> dx, dScale, dBias
  BatchNorm,         ///< x, scale [1, C, 1...], bias {epsilon} -> y, mean, variance of the batch
  /// q [B, H, S, D], k [B, G, T, D], v [B, G, T, E], terms... {scale, guarded, optional boost and body} -> y, rowMax,
  /// rowSum. G divides H, and attention.h has the terms. When guarded, a row of -inf scores gives zeros instead of NaN.
  Attention,
  AttentionGrad,  ///< q, k, v, y, rowMax, rowSum, dy, terms... {the same} -> dq, dk, dv, each with H heads
  /// Attention on packed rows: q [P, H, R, D], k, v, the queries' places [B, S], the keys' places [B, T], terms... A
  /// place is one of the P x R rows, or -1 for a query that is left out or a key that is hidden. No two queries share a
  /// row, and keys only with {shared}. A row without a query gives ones.
  PackedAttention,
  PackedAttentionGrad,  ///< q, k, v, y, rowMax, rowSum, dy, both places, terms... {the same}
  /// base [M, C], targets [N], table [R, C], sources [N], optional weights [N]: base, with each weighted source row of
  /// the table added to its target row. That is an embedding bag, and with the indices swapped its gradient.
  BagSum,
  /// bytes [..., N * bits / 8], scales [..., N], zero points [..., N] {bits, signed}: (level - zero point) * scale. A
  /// byte has its first level in its lowest bits. With {codes}, it has it in its highest, and a level picks a code.
  Dequantise,
  GatherAlong,   ///< data [..., C], indices [..., N]: numpy.take_along_axis, on the last axis.
  GatherConcat,  ///< Pairs of a table [R, C] and indices [N]: the rows that each pair gathers, side by side.
  /// indices [N], updates [N, C], operands... {body}: a Fused whose first Input is zero but for those updates, added to
  /// its rows of C elements.
  ScatterFused,
  Scan,  ///< {body, carried, scanned, turns, reversed}: a loop. See loop.h.

  Fused,  ///< {body}: a graph run as one kernel. Its Inputs are the operands, in order, and its outputs the results.
};

inline constexpr int kOpCount = static_cast<int>(Op::Fused) + 1;

constexpr bool isLeaf(Op op) { return op <= Op::Constant; }
constexpr bool isElementwise(Op op) { return op >= Op::Neg && op <= Op::GeluGrad; }
constexpr bool isView(Op op) { return op >= Op::Reshape && op <= Op::Slice; }
constexpr bool isConvolution(Op op) { return op >= Op::Conv && op <= Op::ConvWeightGrad; }
constexpr bool isCollective(Op op) { return op >= Op::AllReduce && op <= Op::Receive; }
constexpr bool isPointToPoint(Op op) { return op == Op::Send || op == Op::Receive; }
constexpr bool isAttention(Op op) { return op >= Op::Attention && op <= Op::PackedAttentionGrad; }
constexpr bool isComposite(Op op) {
  return op == Op::Gelu || op == Op::GeluGrad || (op >= Op::Softmax && op <= Op::Fused);
}

std::string_view nameOf(Op op);
std::optional<Op> opNamed(std::string_view name);

}  // namespace onnxfit
