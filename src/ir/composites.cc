#include "ir/composites.h"

#include <algorithm>
#include <numbers>

#include "base/error.h"
#include "ir/attention.h"
#include "ir/builder.h"
#include "ir/loop.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

Value rowSum(Value x) { return sum(x, {x.rank() - 1}); }
Value rowMean(Value x) { return mean(x, {x.rank() - 1}); }
Value rowMax(Value x) { return reduce(Op::ReduceMax, x, {x.rank() - 1}); }

/// The factor that GELU multiplies x by.
Value geluGate(Value x, bool tanhForm) {
  return 0.5 * (1.0 + (tanhForm ? tanh(kSqrtTwoOverPi * (x + kGeluCubic * x * x * x)) : erf(x * kSqrtHalf)));
}

Value geluDerivative(Value x, bool tanhForm) {
  const Value gate = geluGate(x, tanhForm);
  if (tanhForm) return gate + x * gate * (1.0 - gate) * (2 * kSqrtTwoOverPi) * (1.0 + 3 * kGeluCubic * x * x);
  return gate + x * exp(-0.5 * x * x) * (kSqrtTwoOverPi / 2);
}

Value oneHot(Value logits, Value labels) { return equal(iota(logits.graph(), logits.shape(), 1), labels); }

Value isClass(Value logits, Value labels) {
  return lessEqual(0.0, labels) & less(labels, static_cast<double>(logits.dim(1)));
}

Values decomposeCrossEntropy(Value logits, Value labels) {
  const Value logSumExp = rowMax(logits) + log(rowSum(exp(logits - rowMax(logits))));
  const Value picked = rowSum(select(oneHot(logits, labels), logits, 0.0));
  return {select(isClass(logits, labels), logSumExp - picked, 0.0), logSumExp};
}

Value decomposeCrossEntropyGrad(Value logits, Value labels, Value logSumExp, Value dLosses) {
  const Value error = exp(logits - logSumExp) - cast(oneHot(logits, labels), logits.dtype());
  return select(isClass(logits, labels), error * dLosses, 0.0);
}

Values decomposeLayerNorm(Value x, Value scale, Value bias, double epsilon) {
  const Value centred = x - rowMean(x);
  const Value inverseDeviation = 1.0 / sqrt(rowMean(square(centred)) + epsilon);
  return {centred * inverseDeviation * scale + bias, rowMean(x), inverseDeviation};
}

Values decomposeLayerNormGrad(Value x, Value scale, Value mean, Value inverseDeviation, Value dy) {
  const Value normal = (x - mean) * inverseDeviation;
  const Value dNormal = dy * scale;
  const Value dx = (dNormal - rowMean(dNormal) - normal * rowMean(dNormal * normal)) * inverseDeviation;
  return {dx, sum(dy * normal, {0}), sum(dy, {0})};
}

/// Both moments are taken about the mean of a sixteenth of x, so one pass over x gives them. That mean cannot be more
/// than four deviations from the true one, so the variance loses at most four bits to cancellation, whatever the data.
Values decomposeBatchNorm(Value x, Value scale, Value bias, double epsilon) {
  const Ints axes = batchNormAxes(x);
  const Value guess = mean(x.rank() > 2 ? sliceAxis(x, 2, 0, ceilDiv(x.dim(2), 16)) : x, axes);
  const Value correction = mean(x - guess, axes);
  const Value centre = guess + correction;
  const Value variance = maximum(mean(square(x - guess), axes) - square(correction), 0.0);
  return {normaliseBatch(x, scale, bias, centre, variance, epsilon), centre, variance};
}

Value decomposeBagSum(const Values& in) {
  const Value rows = gather(in[2], in[3], 0);
  return scatterAdd(in[0], in[1], in.size() == 5 ? rows * unsqueeze(in[4], 1) : rows, 0);
}

Value decomposeDequantise(const Values& in, const Attributes& format) {
  const int64_t bits = format.integer("bits");
  const double count = 1 << bits;
  const Value bytes = unsqueeze(cast(in[0], DType::I32) & 255.0, in[0].rank());
  Ints places;
  for (int64_t shift = 0; shift < 8; shift += bits)
    places.push_back(1 << (format.has("codes") ? 8 - bits - shift : shift));
  Value levels = reshape((bytes / cast(constant(bytes.graph(), places), DType::I32)) & (count - 1), in[1].shape());
  if (format.integer("signed") != 0) levels = select(less(levels, count / 2), levels, levels - count);
  levels = format.has("codes") ? gather(constant(levels.graph(), format.tensor("codes")), cast(levels, DType::I64), 0)
                               : cast(levels, DType::F32);
  return (levels - in[2]) * in[1];
}

Value decomposeGatherConcat(const Values& in) {
  Values parts;
  for (size_t i = 0; i < in.size(); i += 2) parts.push_back(gather(in[i], in[i + 1], 0));
  return concat(parts, 1);
}

Values decomposeScatterFused(const Values& in, const Graph& body) {
  const TensorType& whole = (*std::ranges::find(body.nodes(), Op::Input, &Node::op))->types[0];
  const Value zeros = full(in[0].graph(), {whole.dtype, {whole.size() / in[1].dim(1), in[1].dim(1)}}, 0);
  Values arguments(in.begin() + 1, in.end());
  arguments[0] = reshape(scatterAdd(zeros, in[0], in[1], 0), whole.shape);
  return inlineGraph(body, zeros.graph(), arguments);
}

}  // namespace

Value gelu(Value x, bool tanhForm) { return apply(Op::Gelu, {x}, {{"tanh", int64_t{tanhForm}}}); }

Value softmax(Value x, int64_t axis) {
  const int64_t last = x.rank() - 1;
  return moveAxis(apply(Op::Softmax, {moveAxis(x, axis, last)}), last, axis);
}

Value logSoftmax(Value x, int64_t axis) {
  const Value shifted = x - reduce(Op::ReduceMax, x, {axis});
  return shifted - log(sum(exp(shifted), {axis}));
}

Value layerNorm(Value x, Value scale, Value bias, int64_t axis, double epsilon) {
  const Shape row = joined(Shape(axis, 1), sublist(x.shape(), axis, x.rank()));
  const auto asRow = [&](Value factor) { return flatten(broadcast(factor, row), axis); };
  return reshape(apply(Op::LayerNorm, {flatten(x, axis), asRow(scale), asRow(bias)}, {{"epsilon", epsilon}}),
                 x.shape());
}

Value crossEntropy(Value logits, Value labels) {
  const Values operands = {flatten(logits, logits.rank() - 1), flatten(labels, labels.rank())};
  return reshape(apply(Op::CrossEntropy, operands), labels.shape());
}

Value dequantised(Value bytes, Value scales, Value zeroPoints, const Attributes& format) {
  const Shape shape = replaced(bytes.shape(), bytes.rank() - 1, bytes.dim(-1) * 8 / format.integer("bits"));
  return apply(Op::Dequantise, {bytes, broadcast(scales, shape), broadcast(zeroPoints, shape)}, format);
}

Value flatPositions(Value data, Value indices) {
  const Shape column = replaced(data.shape(), data.rank() - 1, 1);
  return reshape(iota(data.graph(), {elementCount(column)}, 0), column) * static_cast<double>(data.dim(-1)) + indices;
}

Ints batchNormAxes(Value x) { return joined({0}, range(2, x.rank())); }

Value normaliseBatch(Value x, Value scale, Value bias, Value mean, Value variance, double epsilon) {
  return (x - mean) * (scale / sqrt(variance + epsilon)) + bias;
}

Values decompose(const Node& composite, const Values& operands) {
  const Values& in = operands;
  const Attributes& attributes = composite.attributes;
  switch (composite.op) {
    case Op::Gelu: return {in[0] * geluGate(in[0], attributes.integer("tanh") != 0)};
    case Op::GeluGrad: return {in[1] * geluDerivative(in[0], attributes.integer("tanh") != 0)};
    case Op::Softmax: return {exp(in[0] - rowMax(in[0])) / rowSum(exp(in[0] - rowMax(in[0])))};
    case Op::SoftmaxGrad: return {in[0] * (in[1] - rowSum(in[0] * in[1]))};
    case Op::CrossEntropy: return decomposeCrossEntropy(in[0], in[1]);
    case Op::CrossEntropyGrad: return {decomposeCrossEntropyGrad(in[0], in[1], in[2], in[3])};
    case Op::LayerNorm: return decomposeLayerNorm(in[0], in[1], in[2], attributes.real("epsilon"));
    case Op::LayerNormGrad: return decomposeLayerNormGrad(in[0], in[1], in[2], in[3], in[4]);
    case Op::BatchNorm: return decomposeBatchNorm(in[0], in[1], in[2], attributes.real("epsilon"));
    case Op::Attention:
    case Op::AttentionGrad:
    case Op::PackedAttention:
    case Op::PackedAttentionGrad: return decomposeAttention(composite, in);
    case Op::BagSum: return {decomposeBagSum(in)};
    case Op::Dequantise: return {decomposeDequantise(in, attributes)};
    case Op::GatherAlong: return {gather(flat(in[0]), flatPositions(in[0], in[1]), 0)};
    case Op::GatherConcat: return {decomposeGatherConcat(in)};
    case Op::ScatterFused: return decomposeScatterFused(in, attributes.graph("body"));
    case Op::Scan: return decomposeScan(composite, in);
    case Op::Fused: return inlineGraph(attributes.graph("body"), in.at(0).graph(), in);
    default: fail("{} is not a composite", nameOf(composite.op));
  }
}

}  // namespace onnxfit
