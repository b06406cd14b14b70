#include "onnx/operators/heads.h"

#include <cmath>

#include "ir/attention.h"
#include "ir/composites.h"
#include "onnx/expect.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {

Value splitHeads(Value x, int64_t heads) {
  if (x.rank() != 3 || heads < 1 || x.dim(2) % heads != 0) {
    reject("cannot split {} into {} heads", toString(x.shape()), heads);
  }
  return moveAxis(reshape(x, {x.dim(0), x.dim(1), heads, x.dim(2) / heads}), 2, 1);
}

Value mergeHeads(Value x) { return reshape(moveAxis(x, 1, 2), {x.dim(0), x.dim(2), x.dim(1) * x.dim(3)}); }

Value afterPast(Value past, Value x) {
  if (!past || (past.rank() == x.rank() && past.dim(2) == 0 && past.dim(3) == 0)) return x;
  withShape(past, replaced(x.shape(), 2, past.dim(2)), "the past");
  return past.dim(2) == 0 ? x : concat({past, x}, 2);
}

Value rotate(Value x, Value cosines, Value sines, bool interleaved) {
  const int64_t pairs = cosines.dim(-1);
  if (2 * pairs > x.dim(3)) reject("cannot rotate {} features in heads of size {}", 2 * pairs, x.dim(3));
  const Shape angles = {x.dim(0), x.dim(2), pairs};
  const Value c = unsqueeze(stretchedTo(cosines, angles, "cos_cache"), 1);
  const Value s = unsqueeze(stretchedTo(sines, angles, "sin_cache"), 1);
  const int64_t step = interleaved ? 2 : 1;
  const Value real = sliceAxis(x, 3, 0, pairs, step);
  const Value imaginary = sliceAxis(x, 3, interleaved ? 1 : pairs, pairs, step);
  const Values turned = {c * real - s * imaginary, s * real + c * imaginary};
  Values parts = interleaved ? Values{reshape(stack(turned, 4), replaced(x.shape(), 3, 2 * pairs))} : turned;
  if (2 * pairs < x.dim(3)) parts.push_back(sliceAxis(x, 3, 2 * pairs, x.dim(3) - 2 * pairs));
  return concat(parts, 3);
}

int64_t rotaryPairs(const OnnxNode& node, Value x) {
  const int64_t given = node.integer("rotary_embedding_dim", 0);
  const int64_t features = given == 0 ? x.dim(3) : given;
  if (features < 2 || features % 2 != 0) reject("cannot rotate {} features in pairs", features);
  return features / 2;
}

double scaleOrDefault(const OnnxNode& node, Value q) {
  const double scale = node.real("scale", 0);
  return scale != 0 ? scale : 1 / std::sqrt(static_cast<double>(q.dim(3)));
}

Attention::Attention(Value q, Value k, Value v, double scale)
    : q_(withRank(q, 4, "the query")),
      k_(repeatHeads(withShape(k, {q.dim(0), k.dim(1), k.dim(2), q.dim(3)}, "the key"), q.dim(1))),
      v_(repeatHeads(withShape(v, replaced(k.shape(), 3, v.dim(3)), "the value"), q.dim(1))),
      scale_(scale),
      shape_(replaced(q.shape(), 3, k.dim(2))),
      bias_(full(q.graph(), {q.dtype(), {}}, 0)) {
  if (k.dim(2) == 0 || q.dim(3) == 0) reject("the key, of shape {}, is empty", toString(k.shape()));
}

void Attention::addBias(Value bias, std::string_view name) {
  stretchedTo(bias, shape_, name);
  bias = cast(bias, q_.dtype());
  bias_ = bias_.rank() == 0 && uniformValue(bias_) == 0 ? bias : bias_ + bias;
}

void Attention::keepOnly(Value visible) {
  stretchedTo(visible, shape_, "the mask");
  bias_ = select(visible, bias_, kMasked);
}

void Attention::keepWindow(Operand offset, int64_t left, int64_t right) {
  if (left < -1 || right < -1) reject("a side of the window must be a size or -1, but is {}", std::min(left, right));
  const auto behind = [&] { return queryPositions() + offset - keyPositions(); };
  if (left != -1) keepOnly(lessEqual(behind(), static_cast<double>(left)));
  if (right != -1) keepOnly(lessEqual(-static_cast<double>(right), behind()));
}

void Attention::setSoftcap(double cap) {
  if (!(cap >= 0)) reject("softcap must not be negative");
  softcap_ = cap;
}

void Attention::setDropout(const OnnxNode& node) {
  const double ratio = node.real(kAttentionDropout, 0);
  if (!(ratio >= 0 && ratio < 1)) reject("the dropout ratio {} is not in [0, 1)", ratio);
  if (ratio == 0 || node.settings().mode != Mode::Training) return;
  kept_ = lessEqual(ratio, node.random(shape_));
  boost_ = 1 / (1 - ratio);
}

Value Attention::product() const { return matmul(q_, transposeMatrix(k_)) * scale_; }

Value Attention::capped() const { return softcap_ == 0 ? product() : softcap_ * tanh(product() / softcap_); }

Value Attention::weights() const {
  const Value scores = biased();
  if (sinks_) {
    const Value column = broadcast(reshape(sinks_, {shape_[1], 1, 1}), replaced(shape_, 3, 1));
    return sliceAxis(softmax(concat({scores, column}, 3), 3), 3, 0, shape_[3]);
  }
  // The inner select keeps NaN out of the gradient.
  const Value blind = equal(reduce(Op::ReduceMax, broadcast(bias_, shape_), {3}), kMasked);
  return select(blind, 0.0, softmax(select(blind, 0.0, scores), 3));
}

Value Attention::result() const {
  if (softcap_ != 0 || sinks_ || v_.dtype() != q_.dtype()) {
    return matmul(cast(kept_ ? select(kept_, weights() * boost_, 0.0) : weights(), v_.dtype()), v_);
  }
  Values operands = {q_, k_, v_, broadcast(bias_, shape_)};
  Attributes attributes = {{"scale", scale_}, {"guarded", int64_t{1}}};
  if (kept_) {
    operands.push_back(kept_);
    attributes.set("boost", boost_);
  }
  return apply(Op::Attention, operands, attributes);
}

}  // namespace onnxfit::onnx
