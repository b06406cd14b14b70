#include "ir/attention.h"

#include <limits>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

struct Definition {
  Definition(const Node& node, const Values& in, const AttentionTerms& given)
      : attributes(node.attributes),
        terms(given),
        q(in[0]),
        k(repeatHeads(in[1], q.dim(1))),
        v(repeatHeads(in[2], q.dim(1))),
        scores(scaled(matmul(q, transposeMatrix(k))) + terms.bias) {}

  /// `scaled` and `dropped` are their own adjoints, so the backward pass uses them too.
  Value scaled(Value x) const {
    x = x * attributes.real("scale");
    return terms.shown ? select(terms.shown, x, 0.0) : x;
  }

  Value dropped(Value x) const { return terms.kept ? select(terms.kept, x * attributes.real("boost"), 0.0) : x; }

  Value weights(Value largest, Value total) const {
    const Value plain = exp(scores - largest) / total;
    if (attributes.integer("guarded") == 0) return plain;
    return select(equal(largest, -std::numeric_limits<double>::infinity()), 0.0, plain);
  }

  Value scoreGradient(Value y, Value largest, Value total, Value dy) const {
    return weights(largest, total) * (dropped(matmul(dy, transposeMatrix(v))) - sum(dy * y, {3}));
  }

  Values forward() const {
    const Value largest = reduce(Op::ReduceMax, scores, {3});
    const Value total = sum(exp(scores - largest), {3});
    return {matmul(dropped(weights(largest, total)), v), largest, total};
  }

  Values backward(Value y, Value largest, Value total, Value dy) const {
    const Value dProduct = scaled(scoreGradient(y, largest, total, dy));
    return {matmul(dProduct, k), matmul(transposeMatrix(dProduct), q),
            matmul(transposeMatrix(dropped(weights(largest, total))), dy)};
  }

  const Attributes& attributes;
  AttentionTerms terms;
  Value q;
  Value k;
  Value v;
  Value scores;
};

/// From [P, H, R, D] to [B, H, S, D].
Value unpacked(Value packed, Value places) {
  const Value rows = transpose(packed, {0, 2, 1, 3});
  const Shape shape = {rows.dim(0) * rows.dim(1), rows.dim(2), rows.dim(3)};
  return transpose(gather(reshape(rows, shape), places, 0), {0, 2, 1, 3});
}

/// The adjoint of that, into the rows of `like`.
Value packed(Value dense, Value places, Value like) {
  const Shape shape = {like.dim(0), like.dim(2), dense.dim(1), dense.dim(3)};
  const Value zeros = full(dense.graph(), {dense.dtype(), {shape[0] * shape[1], shape[2], shape[3]}}, 0);
  return transpose(reshape(scatterAdd(zeros, places, transpose(dense, {0, 2, 1, 3}), 0), shape), {0, 2, 1, 3});
}

Values decomposePacked(const Node& node, const Values& in, AttentionTerms terms) {
  const size_t tensors = countAttentionTensors(node.op);
  const Value queries = in[tensors];
  const Value keys = in[tensors + 1];
  Values dense;
  for (size_t i = 0; i < tensors; ++i) dense.push_back(unpacked(in[i], i == 1 || i == 2 ? keys : queries));
  // A query that is left out must not bring NaN into the sums over queries.
  const Value isQuery = reshape(lessEqual(0.0, queries), {queries.dim(0), 1, queries.dim(1), 1});
  terms.bias = select(isQuery, terms.bias, 0.0);
  const Definition definition(node, dense, terms);
  if (isAttentionGrad(node.op)) {
    const Values d = definition.backward(dense[3], dense[4], select(isQuery, dense[5], 1.0), dense[6]);
    return {packed(d[0], queries, in[0]), packed(d[1], keys, in[1]), packed(d[2], keys, in[2])};
  }
  const Value isSpare = 1.0 - packed(cast(isQuery, in[0].dtype()), queries, in[0]);
  Values results = definition.forward();
  for (Value& result : results) result = packed(result, queries, in[0]) + isSpare;
  return results;
}

}  // namespace

AttentionTerms AttentionTerms::of(const Node& attention, const Values& operands) {
  const Attributes& attributes = attention.attributes;
  Values terms(operands.begin() + static_cast<int64_t>(firstAttentionTerm(attention.op)), operands.end());
  if (attributes.has("body")) terms = inlineGraph(attributes.graph("body"), operands[0].graph(), terms);
  const bool drops = attributes.has("boost");
  return {terms[0], terms.size() > (drops ? 2 : 1) ? terms[1] : Value(), drops ? terms.back() : Value()};
}

Value repeatHeads(Value x, int64_t heads) {
  if (x.dim(1) == heads) return x;
  if (x.dim(1) == 0 || heads % x.dim(1) != 0) reject("{} query heads cannot share {} key heads", heads, x.dim(1));
  const Value single = unsqueeze(x, 2);
  return reshape(broadcast(single, replaced(single.shape(), 2, heads / x.dim(1))), replaced(x.shape(), 1, heads));
}

Values decomposeAttention(const Node& attention, const Values& operands) {
  const Values& in = operands;
  const AttentionTerms terms = AttentionTerms::of(attention, in);
  if (isPackedAttention(attention.op)) return decomposePacked(attention, in, terms);
  const Definition definition(attention, in, terms);
  return isAttentionGrad(attention.op) ? definition.backward(in[3], in[4], in[5], in[6]) : definition.forward();
}

Value attentionScoreGradient(const Node& attentionGrad) {
  const Values& in = attentionGrad.operands;
  return Definition(attentionGrad, in, AttentionTerms::of(attentionGrad, in)).scoreGradient(in[3], in[4], in[5], in[6]);
}

}  // namespace onnxfit
